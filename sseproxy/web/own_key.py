"""`GET /v1/key`: a caller's own limits and use."""

from sseproxy.accounting.recorder import Recorder
from sseproxy.core.errors import CallerError
from sseproxy.core.jsontext import Json
from sseproxy.web.access import Access


def described(name: str | None, access: Access, accounting: Recorder) -> Json:
    if name is None or (key := access.keys.named(name)) is None:
        raise CallerError(404, "This gateway has no keys, so there are no limits. `sseproxy keys add NAME` makes one.")
    return key.described() | {"used": accounting.use_of([name])[name]._asdict()}
