"""The list of requests, with its search and filters, and the page of one request."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.errors import CallerError
from sseproxy.storage.ledger.store import find, story_of
from sseproxy.storage.location import StoreError
from sseproxy.web.queries import PAGE, PARAMETERS, RequestQuery
from sseproxy.web.status_pages.rendering import Site, render


def requests_page(site: Site, query: Mapping[str, str]) -> tuple[str, int]:
    filters = {name: query.get(name, "").strip() for name in PARAMETERS}
    running = site.recorder.open_requests()

    def page(status: int, problem: str | None = None, **figures: Any) -> tuple[str, int]:
        return render("requests.html", site, problem, filters=filters, open_count=len(running), **figures), status

    try:
        asked = RequestQuery.of(query)
        if asked.only_open:
            return page(200, asked=asked, running=asked.matching(running))
        with site.recorder.ledger.reader() as ledger:
            rows, older = asked.page(ledger)
    except CallerError as error:
        return page(error.status, mistake=error.message)
    except StoreError as error:
        return page(503, str(error))
    return page(200, asked=asked, rows=rows, older=older)


def request_page(site: Site, request_id: str) -> tuple[str, int]:
    """Any of a request's ids finds it. A caller may give one id to several requests, which are then listed."""
    running = next((each for each in site.recorder.open_requests() if each.id == request_id), None)
    try:
        with site.recorder.ledger.reader() as ledger:
            rows = find(ledger, request_id, PAGE)
            story = story_of(ledger, rows[0]) if len(rows) == 1 else None
    except StoreError as error:
        return render("open.html" if running else "found.html", site, str(error), sought=request_id, row=running), 503
    if running and not any(row.id == request_id for row in rows):
        return render("open.html", site, None, row=running), 200
    if len(rows) == 1:
        return render("request.html", site, None, row=rows[0], story=story), 200
    return render("found.html", site, None, sought=request_id, rows=rows, most=PAGE), 200 if rows else 404
