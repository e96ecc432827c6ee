"""The gateway as a view: makes a fresh request of one that a framework has routed, and may have read."""

import logging
from io import BytesIO

from werkzeug import Request, Response
from werkzeug.datastructures import CombinedMultiDict

from sseproxy.web.responding import ClosingBody

log = logging.getLogger("sseproxy")


def forwarded(request: Request, path: str | None) -> Request:
    """`path` is the end of the request's path that is the gateway's. What comes before it is the mount point."""
    environ = dict(request.environ)
    if path is not None:
        own = "/" + path.lstrip("/").encode().decode("latin-1")
        whole = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        environ["SCRIPT_NAME"] = whole.removesuffix(own) if whole.endswith(own) else environ.get("SCRIPT_NAME", "")
        environ["PATH_INFO"] = own
    if "stream" in vars(request):  # Werkzeug keeps it there from its first use. Unread, our own limit applies
        body = request.get_data()
        if not body and request.mimetype == "multipart/form-data":
            environ["CONTENT_TYPE"], body = _form_again(request)
        elif not body and request.content_length:
            log.error("The body was read before Gateway.handle and not kept; call request.get_data() before that")
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        environ |= {"wsgi.input": BytesIO(body), "CONTENT_LENGTH": str(len(body) or request.content_length or 0)}
    return Request(environ, populate_request=False)


def for_framework(response: Response, request: Request) -> Response:
    """Flask changes a response's class, and never closes one that `after_request` replaces or fails on."""
    if response.is_sequence:
        return response
    return Response(
        ClosingBody(response.get_app_iter(request.environ), response.close), response.status, response.headers
    )


def _form_again(request: Request) -> tuple[str, bytes]:
    """Werkzeug does not keep the bytes of a form that it has parsed, as a CSRF check makes it do."""
    from werkzeug.test import encode_multipart

    for _, files in request.files.lists():
        for file in files:
            file.seek(0)
    boundary, body = encode_multipart(CombinedMultiDict([request.form, request.files]))
    return f"multipart/form-data; boundary={boundary}", body
