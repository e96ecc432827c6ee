"""A provider that answers every prompt from the script, with the fault that the model's name asks for."""

import json
import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from sseproxy.cli.demo import script

FAULTS = {
    "missing-done": "leaves out the closing [DONE] or message_stop",
    "extra-done": "adds a [DONE], whatever the format and even to JSON",
    "cut": "stops in the middle of the answer",
    "cut-once": "stops in the middle too, but gives the rest when the gateway asks",
}

_SSE, _JSON = "text/event-stream", "application/json"
_FORMATS = {"/v1/chat/completions": "openai", "/v1/responses": "responses", "/v1/messages": "anthropic"}


def scripted_provider(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    path = environ["PATH_INFO"]
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    if gemini := re.fullmatch(r"/v1\w*/models/(.+):(generateContent|streamGenerateContent)", path):
        format, model, stream = "gemini", gemini[1], gemini[2] != "generateContent"
    elif path in _FORMATS and body:
        request = json.loads(body)
        format, model, stream = _FORMATS[path], request.get("model"), request.get("stream") is True
    else:
        start_response("404 Not Found", [("content-type", _JSON)])
        return [b'{"error": {"message": "The scripted provider only generates answers."}}']
    if model == "cut-once" and stream and script.PIECES[0].encode() not in body:
        model = "cut"
    media_type, writes = _stream(format, model) if stream else _json(format, model)
    start_response("200 OK", [("content-type", media_type)])
    return writes


def _stream(format: str, model: str) -> tuple[str, list[bytes]]:
    _, frames = script.answer(format)
    if model == "missing-done" and format in ("openai", "anthropic"):  # the others have no separate terminator
        del frames[-1]
    elif model == "extra-done":
        frames[-1] += script.DONE  # in one write, or the gateway may have closed before it comes
    elif model == "cut":
        first_text = next(place for place, frame in enumerate(frames) if script.PIECES[0].encode() in frame)
        del frames[first_text + 1 :]
    return _SSE, frames


def _json(format: str, model: str) -> tuple[str, list[bytes]]:
    body, _ = script.answer(format)
    if model == "extra-done":
        return _SSE, [body + b"\n\n" + script.DONE]
    return _JSON, [body[: len(body) // 2] if model == "cut" else body]
