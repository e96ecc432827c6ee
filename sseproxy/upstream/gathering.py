"""Makes an attempt's several calls, and hands their replies back as one."""

from collections.abc import Callable
from contextlib import closing
from io import BytesIO

from requests import Response
from urllib3.exceptions import HTTPError

from sseproxy.core.errors import bad_answer
from sseproxy.operations.batches import Batches
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.faults import broken
from sseproxy.upstream.reader import READ_SIZE


def gathered(batches: Batches, post: Callable[[bytes], Response], lease: Lease, limit: int) -> Response:
    """The first HTTP error, or else the whole answer under the last call's headers."""
    whole = Response()
    for body in batches.bodies:
        response = post(body)
        if response.status_code >= 300:
            return response
        with closing(response):
            batches.add(_content(response, limit), response.headers)
        lease.release()
        _check_size(batches.size, limit)
        whole.headers = response.headers
    whole.status_code, whole.raw = 200, BytesIO(batches.answer())
    return whole


def _content(response: Response, limit: int) -> bytes:
    content = bytearray()
    try:
        for data in response.iter_content(READ_SIZE):
            content += data
            _check_size(len(content), limit)
    except (OSError, ValueError, HTTPError) as error:
        raise broken(error) from None
    return bytes(content)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise bad_answer(f"sent more than max_folded_bytes ({limit}) to rebuild")
