"""The demo's provider. It gives one scripted answer in each format, with the fault that the model's name asks for."""

import json
import re
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

PIECES = ("This answer", " is scripted.")
TEXT = "".join(PIECES)
DONE = b"data: [DONE]\n\n"

Json = dict[str, Any]

_HEAD = {"id": "scripted-1", "model": "scripted"}
_INPUT_TOKENS, _OUTPUT_TOKENS = 9, 5

FAULTS = {
    "missing-done": "leaves out the closing [DONE] or message_stop",
    "extra-done": "adds a [DONE], whatever the format and even to JSON",
    "cut": "stops in the middle of the answer",
    "cut-once": "stops in the middle too, but gives the rest when the gateway asks",
}

_TERMINATORS = (DONE, b"event: message_stop")  # the other formats end on a frame of the answer itself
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
    if model == "cut-once" and stream and PIECES[0].encode() not in body:
        model = "cut"
    media_type, writes = _stream(format, model) if stream else _json(format, model)
    start_response("200 OK", [("content-type", media_type)])
    return writes


def _stream(format: str, model: str) -> tuple[str, list[bytes]]:
    _, frames = answer(format)
    if model == "missing-done" and frames[-1].startswith(_TERMINATORS):
        del frames[-1]
    elif model == "extra-done":
        frames[-1] += DONE  # in one write, or the gateway may have closed before it comes
    elif model == "cut":
        first_text = next(place for place, frame in enumerate(frames) if PIECES[0].encode() in frame)
        del frames[first_text + 1 :]
    return _SSE, frames


def _json(format: str, model: str) -> tuple[str, list[bytes]]:
    body, _ = answer(format)
    if model == "extra-done":
        return _SSE, [body + b"\n\n" + DONE]
    return _JSON, [body[: len(body) // 2] if model == "cut" else body]


def answer(format: str) -> tuple[bytes, list[bytes]]:
    """Returns the answer as one JSON body, and as the frames of a stream."""
    writers = {"openai": _openai, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
    body, frames = writers[format]()
    return json.dumps(body).encode(), frames


def _openai() -> tuple[Json, list[bytes]]:
    usage = _usage("prompt_tokens", "completion_tokens", "total_tokens")

    def chunk(delta: Json, reason: str | None = None, **fields: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return _data(_HEAD | {"object": "chat.completion.chunk", "created": 0, "choices": [choice], **fields})

    frames = [chunk({"role": "assistant"}), *(chunk({"content": piece}) for piece in PIECES)]
    choice = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
    body = _HEAD | {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}
    return body, [*frames, chunk({}, "stop", usage=usage), DONE]


def _responses() -> tuple[Json, list[bytes]]:
    part = {"type": "output_text", "text": TEXT, "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
    begun = _HEAD | {"object": "response", "created_at": 0, "status": "in_progress", "output": []}
    usage = _usage("input_tokens", "output_tokens", "total_tokens")
    body = begun | {"status": "completed", "output": [item], "usage": usage}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    events: list[tuple[str, Json]] = [
        ("created", {"response": begun}),
        ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}),
        ("content_part.added", place | {"part": part | {"text": ""}}),
        *(("output_text.delta", place | {"delta": piece}) for piece in PIECES),
        ("output_text.done", place | {"text": TEXT}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": body}),
    ]
    return body, [_event(f"response.{name}", sequence_number=n, **each) for n, (name, each) in enumerate(events)]


def _anthropic() -> tuple[Json, list[bytes]]:
    usage = {"input_tokens": _INPUT_TOKENS, "output_tokens": _OUTPUT_TOKENS}
    begun = _HEAD | {"type": "message", "role": "assistant", "content": [], "usage": usage | {"output_tokens": 0}}
    stop = {"stop_reason": "end_turn", "stop_sequence": None}
    body = begun | stop | {"content": [{"type": "text", "text": TEXT}], "usage": usage}
    return body, [
        _event("message_start", message=begun),
        _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(_event("content_block_delta", index=0, delta={"type": "text_delta", "text": each}) for each in PIECES),
        _event("content_block_stop", index=0),
        _event("message_delta", delta=stop, usage=usage),
        _event("message_stop"),
    ]


def _gemini() -> tuple[Json, list[bytes]]:
    usage = {"usageMetadata": _usage("promptTokenCount", "candidatesTokenCount", "totalTokenCount")}

    def chunk(text: str, **fields: str) -> Json:
        return {"candidates": [{"index": 0, "content": {"role": "model", "parts": [{"text": text}]}, **fields}]}

    chunks = [*map(chunk, PIECES[:-1]), chunk(PIECES[-1], finishReason="STOP") | usage]
    return chunk(TEXT, finishReason="STOP") | usage, [_data(each) for each in chunks]


def _data(value: Json) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


def _event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


def _usage(input: str, output: str, total: str) -> Json:
    return {input: _INPUT_TOKENS, output: _OUTPUT_TOKENS, total: _INPUT_TOKENS + _OUTPUT_TOKENS}
