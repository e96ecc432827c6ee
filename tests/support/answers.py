"""What a provider of each format sends.

An `Answer` says what the model did, in no format. `TEXT` (the default), `CALLS`, `THOUGHT` and `TOO_LONG`
are ready-made.

    body("anthropic", CALLS)             # one JSON body, as bytes
    stream("openai").whole               # a list of frames, each with its blank line
    stream("openai").cut                 # all the output, but no reason for stopping
    stream("openai").unterminated        # complete, but without the terminator
    stream("openai").opening             # also .output, .finish and .terminator
    error_body("gemini", 429, "Slow down")
    error_frame("gemini", 503, "Busy")   # the same inside a stream
    frame({"type": "ping"}, "ping")      # any other frame
"""

import json
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.questions import family

DONE = b"data: [DONE]\n\n"
MODEL = "sample-model"
SIGNATURE = "c2lnbmVkIGJ5IHRoZSBwcm92aWRlcg=="


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: dict


class Usage(NamedTuple):
    input: int  # includes `cached`
    output: int  # includes `reasoning`
    cached: int = 0
    reasoning: int = 0


@dataclass(frozen=True)
class Answer:
    pieces: tuple[str, ...] = ()  # the text, one delta each
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    stop: str = "end"  # or "calls", "length" or "filtered"
    usage: Usage = Usage(11, 7)  # noqa: RUF009

    @property
    def text(self):
        return "".join(self.pieces)


TEXT = Answer(("Hello", ", wörld", " 北🙂"))
CALLS = Answer(
    ("Let me", " look."),
    calls=(Call("call_one", "weather", {"city": "Zürich"}), Call("call_two", "clock", {"zone": "CET"})),
    stop="calls",
    usage=Usage(120, 31, cached=80),
)
THOUGHT = Answer(("Four", "."), reasoning="Two and two make four.", usage=Usage(14, 25, reasoning=20))
TOO_LONG = Answer(("Once upon", " a"), stop="length")


class Stream(NamedTuple):
    opening: list[bytes]  # what comes before any output
    output: list[bytes]
    finish: list[bytes]  # from the frame that makes the answer complete
    terminator: list[bytes]  # empty where that frame is itself the ending

    @property
    def cut(self):
        return self.opening + self.output

    @property
    def unterminated(self):
        return self.cut + self.finish

    @property
    def whole(self):
        return self.unterminated + self.terminator


def encode(value):
    return json.dumps(value, ensure_ascii=False).encode()


def frame(data, event=None):
    return (f"event: {event}\n".encode() if event else b"") + b"data: " + encode(data) + b"\n\n"


def stream(format, answer=TEXT, *, usage=True):
    """`usage=False` leaves out the usage chunk that an `openai` provider sends only when asked."""
    if format == "openai":
        return _chat_stream(answer, usage)
    if family(format) == "gemini":
        return _gemini_stream(format, answer)
    return {"responses": _responses_stream, "anthropic": _anthropic_stream}[format](answer)


def body(format, answer=TEXT):
    if family(format) == "gemini":
        return encode(_gemini_chunk(format, _gemini_parts(answer, [answer.text]), answer))
    return encode({"openai": _chat_body, "responses": _response, "anthropic": _anthropic_body}[format](answer))


def error_body(format, status=500, message="Something broke"):
    return encode(_error(format, status, message))


def error_frame(format, status=500, message="Something broke"):
    error = _error(format, status, message)
    if format == "responses":
        failure = {"code": error["error"]["code"], "message": message}
        return _event("response.failed", response=_RESPONSE | {"status": "failed", "error": failure})
    return frame(error, "error" if format == "anthropic" else None)


_ERROR_NAMES = {  # OpenAI's code, Anthropic's type, Google's status
    400: ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"),
    401: ("invalid_api_key", "authentication_error", "UNAUTHENTICATED"),
    403: ("permission_denied", "permission_error", "PERMISSION_DENIED"),
    404: ("model_not_found", "not_found_error", "NOT_FOUND"),
    429: ("rate_limit_exceeded", "rate_limit_error", "RESOURCE_EXHAUSTED"),
    500: ("server_error", "api_error", "INTERNAL"),
    503: ("server_error", "overloaded_error", "UNAVAILABLE"),
    529: ("server_error", "overloaded_error", "UNAVAILABLE"),
}


def _error(format, status, message):
    openai, anthropic, google = _ERROR_NAMES.get(status) or _ERROR_NAMES[400 if status < 500 else 500]
    if format == "anthropic":
        return {"type": "error", "error": {"type": anthropic, "message": message}}
    if family(format) == "gemini":
        return {"error": {"code": status, "message": message, "status": google}}
    return {"error": {"message": message, "type": openai, "param": None, "code": openai}}


def _event(kind, **fields):
    return frame({"type": kind, **fields}, kind)


def _arguments(call):
    return json.dumps(call.arguments, ensure_ascii=False)


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


# OpenAI Chat Completions

_CHAT = {"id": "chatcmpl-sample", "created": 1700000000, "model": MODEL}
_FINISH_REASONS = {"end": "stop", "calls": "tool_calls", "length": "length", "filtered": "content_filter"}


def _chat_usage(usage):
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def _chat_call(call, arguments):
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _chat_body(answer):
    message = {"role": "assistant", "content": answer.text or None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = [_chat_call(call, _arguments(call)) for call in answer.calls]
    choice = {"index": 0, "message": message, "finish_reason": _FINISH_REASONS[answer.stop]}
    return _CHAT | {"object": "chat.completion", "choices": [choice], "usage": _chat_usage(answer.usage)}


def _chat_stream(answer, usage):
    head = _CHAT | {"object": "chat.completion.chunk"}

    def chunk(finish_reason=None, **delta):
        return frame(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    output = [chunk(reasoning_content=half) for half in _halves(answer.reasoning)]
    output += [chunk(content=piece) for piece in answer.pieces]
    for index, call in enumerate(answer.calls):
        deltas = [
            _chat_call(call, ""),
            *({"function": {"arguments": half}} for half in _halves(_arguments(call))),
        ]
        output += [chunk(tool_calls=[{"index": index, **delta}]) for delta in deltas]
    finish = [chunk(_FINISH_REASONS[answer.stop])]
    if usage:
        finish.append(frame(head | {"choices": [], "usage": _chat_usage(answer.usage)}))
    return Stream([chunk(role="assistant", content="")], output, finish, [DONE])


# OpenAI Responses

_RESPONSE = {
    "id": "resp_sample",
    "object": "response",
    "created_at": 1700000000,
    "model": MODEL,
    "status": "in_progress",
    "output": [],
}


def _response(answer):
    items = []
    if answer.reasoning:
        summary = [{"type": "summary_text", "text": answer.reasoning}]
        items.append({"type": "reasoning", "id": "rs_sample", "summary": summary, "encrypted_content": SIGNATURE})
    if answer.text:
        content = [{"type": "output_text", "text": answer.text, "annotations": []}]
        items.append({"type": "message", "id": "msg_sample", "role": "assistant", "content": content})
    for call in answer.calls:
        ids = {"id": f"fc_{call.id}", "call_id": call.id}
        items.append({"type": "function_call", **ids, "name": call.name, "arguments": _arguments(call)})
    reason = {"length": "max_output_tokens", "filtered": "content_filter"}.get(answer.stop)
    return _RESPONSE | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": [item | {"status": "completed"} for item in items],
        "usage": {
            "input_tokens": answer.usage.input,
            "output_tokens": answer.usage.output,
            "total_tokens": answer.usage.input + answer.usage.output,
            "input_tokens_details": {"cached_tokens": answer.usage.cached},
            "output_tokens_details": {"reasoning_tokens": answer.usage.reasoning},
        },
    }


def _item_events(item, answer):
    """The events of one output item, as (name, fields)."""
    begun = item | {"status": "in_progress"}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": begun | {"arguments": ""}}
        for half in _halves(item["arguments"]):
            yield "function_call_arguments.delta", {"item_id": item["id"], "delta": half}
        yield "function_call_arguments.done", {"item_id": item["id"], "arguments": item["arguments"]}
    else:
        field, part_name, text_name, pieces = {
            "message": ("content", "content_part", "output_text", answer.pieces),
            "reasoning": (
                "summary",
                "reasoning_summary_part",
                "reasoning_summary_text",
                _halves(answer.reasoning),
            ),
        }[item["type"]]
        [part] = item[field]
        place = {"item_id": item["id"], f"{field}_index": 0}
        begun.pop("encrypted_content", None)
        yield "output_item.added", {"item": begun | {field: []}}
        yield f"{part_name}.added", place | {"part": part | {"text": ""}}
        yield from ((f"{text_name}.delta", place | {"delta": piece}) for piece in pieces)
        yield f"{text_name}.done", place | {"text": part["text"]}
        yield f"{part_name}.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _responses_stream(answer):
    final = _response(answer)
    events = [("created", {"response": _RESPONSE}), ("in_progress", {"response": _RESPONSE})]
    for index, item in enumerate(final["output"]):
        events += [(name, fields | {"output_index": index}) for name, fields in _item_events(item, answer)]
    events.append((final["status"], {"response": final}))
    frames = [_event(f"response.{name}", sequence_number=n, **fields) for n, (name, fields) in enumerate(events)]
    opening = 4 if answer.text and not answer.reasoning else 2
    return Stream(frames[:opening], frames[opening:-1], frames[-1:], [])


# Anthropic Messages

_STOP_REASONS = {"end": "end_turn", "calls": "tool_use", "length": "max_tokens", "filtered": "refusal"}


def _anthropic_body(answer):
    blocks = [{"type": "thinking", "thinking": answer.reasoning, "signature": SIGNATURE}] if answer.reasoning else []
    blocks += [{"type": "text", "text": answer.text}] if answer.text else []
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": input} for id, name, input in answer.calls]
    return {
        "id": "msg_sample",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": blocks,
        "stop_reason": _STOP_REASONS[answer.stop],
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.usage.input - answer.usage.cached,
            "cache_read_input_tokens": answer.usage.cached,
            "output_tokens": answer.usage.output,
        },
    }


def _block_deltas(block, answer):
    """The block as it starts, and the deltas that fill it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": piece} for piece in answer.pieces]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(block["thinking"])]
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return block | {"thinking": "", "signature": ""}, [*deltas, signature]
    halves = _halves(encode(block["input"]).decode())
    return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in halves]


def _anthropic_stream(answer):
    final = _anthropic_body(answer)
    begun = final | {"content": [], "stop_reason": None, "usage": final["usage"] | {"output_tokens": 1}}
    frames = [_event("message_start", message=begun)]
    for index, block in enumerate(final["content"]):
        empty, deltas = _block_deltas(block, answer)
        frames.append(_event("content_block_start", index=index, content_block=empty))
        frames += [_event("content_block_delta", index=index, delta=delta) for delta in deltas]
        frames.append(_event("content_block_stop", index=index))
    stop = {"stop_reason": final["stop_reason"], "stop_sequence": None}
    finish = _event("message_delta", delta=stop, usage={"output_tokens": answer.usage.output})
    opening = 2 if answer.text and not answer.reasoning else 1
    return Stream(frames[:opening], frames[opening:], [finish], [_event("message_stop")])


# Gemini, Vertex and Cloud Code

_GEMINI_REASONS = {"end": "STOP", "calls": "STOP", "length": "MAX_TOKENS", "filtered": "SAFETY"}


def _gemini_parts(answer, pieces):
    parts = [{"text": answer.reasoning, "thought": True}] if answer.reasoning else []
    parts += [{"text": piece} for piece in pieces if piece]
    return parts + [{"functionCall": {"name": call.name, "args": call.arguments}} for call in answer.calls]


def _gemini_chunk(format, parts, finished=None):
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
    chunk = {"candidates": [candidate], "modelVersion": MODEL, "responseId": "sample"}
    if finished:
        usage = finished.usage
        candidate["finishReason"] = _GEMINI_REASONS[finished.stop]
        chunk["usageMetadata"] = {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cached,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.input + usage.output,
        }
    return {"response": chunk} if format == "cloudcode" else chunk


def _gemini_stream(format, answer):
    output = [frame(_gemini_chunk(format, [part])) for part in _gemini_parts(answer, answer.pieces)]
    return Stream([], output, [frame(_gemini_chunk(format, [{"text": ""}], answer))], [])
