"""The list of requests, with its search and filters, and the page of one request."""

import time
from collections.abc import Mapping

from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.store import Filter, Page, find, search, story_of
from sseproxy.storage.location import StoreError
from sseproxy.web.status_pages.rendering import Site, number_in, render

# A filter's name in the query. Google's clients send their secret as `key`.
PARAMETERS = {field: field for field in Filter._fields} | {"key": "key_name"}
PAGE = 50
SEARCH_SECONDS = 0.1  # after which a page that is still short is shown, with a link that searches on


def requests_page(site: Site, query: Mapping[str, str]) -> tuple[str, int]:
    filters = {name: query.get(name, "").strip() for name in PARAMETERS.values()}
    wanted = Filter(**{field: filters[name] or None for field, name in PARAMETERS.items()})
    before = number_in(query, "before")
    try:
        with site.recorder.ledger.reader() as ledger:
            page = _filled(ledger, wanted, before)
    except StoreError as error:
        return render("requests.html", site, str(error), filters=filters), 503
    return render("requests.html", site, None, filters=filters, rows=page.rows, older=page.older, before=before), 200


def request_page(site: Site, request_id: str) -> tuple[str, int]:
    """By any of its ids. A caller may give one id to several requests, which are then listed."""
    try:
        with site.recorder.ledger.reader() as ledger:
            rows = find(ledger, request_id, PAGE)
            story = story_of(ledger, rows[0]) if len(rows) == 1 else None
    except StoreError as error:
        return render("found.html", site, str(error), sought=request_id), 503
    if len(rows) == 1:
        return render("request.html", site, None, row=rows[0], story=story), 200
    return render("found.html", site, None, sought=request_id, rows=rows, most=PAGE), 200 if rows else 404


def _filled(ledger: Ledger, wanted: Filter, before: int | None) -> Page:
    deadline = time.monotonic() + SEARCH_SECONDS
    rows, older = search(ledger, wanted, PAGE, before)
    while older and len(rows) < PAGE and time.monotonic() < deadline:
        more, older = search(ledger, wanted, PAGE - len(rows), older)
        rows += more
    return Page(rows, older)
