"""The routes of the status pages."""

import re
from urllib.parse import quote

from werkzeug import Request, Response

from sseproxy.accounting.recorder import Recorder
from sseproxy.config import Config
from sseproxy.core.errors import ApiError
from sseproxy.web.access import Access

CHALLENGE = 'Basic realm="sseproxy: any name, and an admin key as the password"'
_PATHS = re.compile(r"|/keys|/requests(/[^/]+)?")


def is_page(request: Request, path: str) -> bool:
    return request.method in ("GET", "HEAD") and bool(_PATHS.fullmatch(path))


def respond(request: Request, path: str, config: Config, access: Access, accounting: Recorder) -> Response:
    from sseproxy.web.status_pages import keys, overview, rendering, requests

    prefix = quote(request.root_path)
    headers = {
        "content-security-policy": rendering.POLICY,
        "cache-control": "no-store",
        "referrer-policy": "no-referrer",
    }
    try:
        access.require_admin(request)
    except ApiError as error:
        # A browser asks for another key only after a 401.
        status = 401 if "sign-in" in request.args and access.keys.needed else error.status
        if status == 401:
            headers["www-authenticate"] = CHALLENGE
        page = rendering.refusal(prefix, status, error.message, access.keys.needed)
        return Response(page, status, headers, mimetype="text/html")
    site = rendering.Site(
        config=config,
        recorder=accounting,
        keys=access.keys.listed(),
        keys_needed=access.keys.needed,
        origin=request.host_url.rstrip("/"),
        prefix=prefix,
        key_store_error=access.keys.error,
        reload_failure=access.reload_failure,
    )
    site.catch_up()
    if not path:
        page, status = overview.overview(site, request.args), 200
    elif path == "/keys":
        page, status = keys.keys_page(site, request.args)
    elif sought := path.removeprefix("/requests").removeprefix("/") or request.args.get("id", "").strip():
        page, status = requests.request_page(site, sought)
    else:
        page, status = requests.requests_page(site, request.args)
    return Response(page.encode(errors="replace"), status, headers, mimetype="text/html")
