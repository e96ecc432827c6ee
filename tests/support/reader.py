"""Reads what a client received, strictly, and fails on anything that a real client could trip over.

    result = read_stream("anthropic", body)       # or read_json, or read(format, body, content_type)
    result.text, result.reasoning, result.calls   # calls are `answers.Call`s
    result.stop                                   # "end", "calls", "length", "filtered" or None
    result.usage                                  # an `answers.Usage`, or None
    result.error                                  # the message of an error ending or error body, or None
    assert_same(result, answers.CALLS)

A stream must have its format's one ending, a success or an error, and nothing after it. So a result is
always either complete (`stop`) or failed (`error`). `read_json` also takes Gemini's streamed array, and
`events(body)` gives a stream's (name, data) pairs without judging them.
"""

import json
import re
from dataclasses import dataclass, field

from tests.support.answers import Call, Usage
from tests.support.questions import family


@dataclass
class Result:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    stop: str | None = None
    usage: Usage | None = None
    error: str | None = None


def assert_same(result, answer, *, usage=True):
    """Call ids and reasoning tokens are not compared, since not every format has them."""
    assert result.error is None
    assert (result.text, result.reasoning, result.stop) == (answer.text, answer.reasoning, answer.stop)
    assert [call[1:] for call in result.calls] == [call[1:] for call in answer.calls]
    if usage:
        assert result.usage and result.usage[:3] == answer.usage[:3]


def read(format, body, content_type):
    readers = {"text/event-stream": read_stream, "application/json": read_json}
    return readers[content_type.partition(";")[0]](format, body)


def read_json(format, body):
    value = json.loads(body)
    if family(format) == "gemini":
        return _gemini(format, value if isinstance(value, list) else [value])
    if value.get("error"):
        return Result(error=_error_message(format, value))
    if format == "openai":
        assert value["object"] == "chat.completion"
        [choice] = value["choices"]
        return _chat(choice["message"], choice["finish_reason"], value.get("usage"))
    return _response(value) if format == "responses" else _message(value)


def read_stream(format, body):
    if family(format) == "gemini":
        return _gemini_stream(format, body)
    found = events(body)
    assert found, "the stream is empty"
    if format == "openai":
        return _chat_stream([data for _, data in found])
    assert all(data != "[DONE]" for _, data in found), f"[DONE] does not belong in {format}"
    values = [json.loads(data) for _, data in found]
    assert [name for name, _ in found] == [value["type"] for value in values]
    return _responses_stream(values) if format == "responses" else _anthropic_stream(values)


def events(body):
    *frames, rest = re.sub(r"\r\n?", "\n", body.decode("utf-8-sig")).split("\n\n")
    assert not rest.strip("\n"), f"the last frame is not closed: {rest!r}"
    found = []
    for frame in frames:
        fields = {"event": [], "data": [], "id": [], "retry": [], "": []}
        for line in frame.split("\n"):
            name, _, value = line.partition(":")
            assert name in fields, f"not a line of an event stream: {line!r}"
            fields[name].append(value.removeprefix(" "))
        assert len(fields["event"]) <= 1, f"two events in one frame: {frame!r}"
        if fields["data"]:
            found.append(("".join(fields["event"]) or None, "\n".join(fields["data"])))
    return found


def _error_message(format, value):
    error = value["error"]
    if format == "anthropic":
        assert value["type"] == "error" and error["type"]
    elif family(format) == "gemini":
        assert isinstance(error["code"], int) and error["status"]
    else:
        assert "type" in error
    assert error["message"]
    return error["message"]


def _arguments(text, whole):
    """Arguments that an error or a token limit broke off stay text."""
    try:
        return json.loads(text)
    except ValueError:
        assert not whole, f"a call's arguments are not JSON: {text!r}"
        return text


# OpenAI Chat Completions

_FINISH_REASONS = {"stop": "end", "tool_calls": "calls", "length": "length", "content_filter": "filtered"}


def _chat(message, finish_reason, usage, error=None):
    assert error or message.get("role") == "assistant"
    assert error or finish_reason, "the answer has neither a finish_reason nor an error"
    stop = None if error else _FINISH_REASONS[finish_reason]
    calls = [
        Call(call["id"], call["function"]["name"], _arguments(call["function"]["arguments"], stop == "calls"))
        for call in message.get("tool_calls") or []
    ]
    usage = usage and _openai_usage(usage, "prompt_tokens", "completion_tokens")
    return Result(message.get("content") or "", message.get("reasoning_content") or "", calls, stop, usage, error)


def _openai_usage(usage, input, output):
    assert usage["total_tokens"] == usage[input] + usage[output]
    cached = (usage.get(f"{input}_details") or {}).get("cached_tokens", 0)
    reasoning = (usage.get(f"{output}_details") or {}).get("reasoning_tokens", 0)
    return Usage(usage[input], usage[output], cached, reasoning)


def _chat_stream(datas):
    assert datas.count("[DONE]") == 1 and datas[-1] == "[DONE]", "the stream must end on its one [DONE]"
    chunks = [json.loads(data) for data in datas[:-1]]
    error = _error_message("openai", chunks.pop()) if chunks and "error" in chunks[-1] else None
    message = {"content": "", "reasoning_content": "", "tool_calls": []}
    finish_reason = usage = None
    for chunk in chunks:
        assert "error" not in chunk, "the stream goes on after an error"
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            assert not finish_reason, "the stream goes on after its finish_reason"
            finish_reason = choice.get("finish_reason")
            _add_chat_delta(message, choice["delta"])
    return _chat(message, finish_reason, usage, error)


def _add_chat_delta(message, delta):
    message.setdefault("role", delta.get("role"))
    for name in ("content", "reasoning_content"):
        message[name] += delta.get(name) or ""
    calls = message["tool_calls"]
    for piece in delta.get("tool_calls") or []:
        if piece["index"] == len(calls):
            calls.append({"id": piece["id"], "function": {"name": piece["function"]["name"], "arguments": ""}})
        else:
            assert not piece["function"].get("name"), "a call's name is sent twice"
        calls[piece["index"]]["function"]["arguments"] += piece["function"].get("arguments", "")


# OpenAI Responses

_RESPONSE_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def _response(response):
    assert response["object"] == "response" and response["status"] in ("completed", "incomplete")
    result = Result(stop="end")
    whole = response["status"] == "completed"
    for item in response["output"]:
        if item["type"] == "message":
            result.text += "".join(part.get("text", "") for part in item["content"])
        elif item["type"] == "reasoning":
            result.reasoning += "".join(part["text"] for part in item["summary"] or item.get("content") or [])
        elif item["type"] == "function_call":
            result.calls.append(Call(item["call_id"], item["name"], _arguments(item["arguments"], whole)))
            result.stop = "calls"
    if not whole:
        reason = response["incomplete_details"]["reason"]
        result.stop = {"max_output_tokens": "length", "content_filter": "filtered"}[reason]
    if response.get("usage"):
        result.usage = _openai_usage(response["usage"], "input_tokens", "output_tokens")
    return result


def _responses_stream(values):
    def of(*names):
        return [value for value in values if value["type"].removeprefix("response.") in names]

    *before, last = values
    assert last["type"] in _RESPONSE_ENDINGS, f"the stream ends on {last['type']}"
    assert not [value for value in before if value["type"] in (*_RESPONSE_ENDINGS, "error")], "two endings"
    numbers = [value["sequence_number"] for value in values if "sequence_number" in value]
    assert numbers == sorted(set(numbers)), "sequence numbers must rise"
    assert of("created") == values[:1] or (not before and of("failed")), "one response.created must come first"
    open_items = set()
    for value in before:
        if value["type"] == "response.output_item.added":
            open_items.add(value["output_index"])
        assert "output_index" not in value or value["output_index"] in open_items, f"no open item for {value}"
        if value["type"] == "response.output_item.done":
            open_items.remove(value["output_index"])
    text = "".join(value["delta"] for value in of("output_text.delta"))
    if last["type"] == "response.failed":
        assert last["response"]["status"] == "failed"
        assert last.get("error"), "without a top-level error, OpenAI's SDK does not raise"
        reasoning = "".join(value["delta"] for value in of("reasoning_summary_text.delta", "reasoning_text.delta"))
        return Result(text, reasoning, error=last["error"]["message"])
    assert not open_items and last["type"] == f"response.{last['response']['status']}"
    assert [value["item"] for value in of("output_item.done")] == last["response"]["output"]
    result = _response(last["response"])
    assert text == result.text, "the deltas and the final response differ"
    return result


# Anthropic Messages

_STOP_REASONS = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "calls",
    "max_tokens": "length",
    "refusal": "filtered",
}
_DELTAS = {  # the block that each belongs to, and the field that it adds to
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}


def _message(message, error=None):
    assert (message["type"], message["role"]) == ("message", "assistant")
    assert error or message["stop_reason"], "the answer has neither a stop_reason nor an error"
    result = Result(stop=None if error else _STOP_REASONS[message["stop_reason"]], error=error)
    for block in message["content"]:
        result.text += block.get("text", "")
        result.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            streamed = block.get("partial_json")
            arguments = _arguments(streamed, result.stop == "calls") if streamed else block["input"]
            result.calls.append(Call(block["id"], block["name"], arguments))
    usage = message["usage"]
    cached = usage.get("cache_read_input_tokens") or 0
    prompt = usage["input_tokens"] + cached + (usage.get("cache_creation_input_tokens") or 0)
    result.usage = Usage(prompt, usage["output_tokens"], cached)
    return result


def _anthropic_stream(values):
    *before, last = values
    assert last["type"] in ("message_stop", "error"), f"the stream ends on {last['type']}"
    error = _error_message("anthropic", last) if last["type"] == "error" else None
    if error and not before:
        return Result(error=error)
    assert before and before[0]["type"] == "message_start", "message_start must come first"
    message, current = before[0]["message"], None
    for value in before[1:]:
        assert value["type"] not in ("message_start", "message_stop", "error"), f"an extra {value['type']}"
        if value["type"] == "content_block_start":
            assert current is None and value["index"] == len(message["content"]), f"out of turn: {value}"
            current = value["index"]
            message["content"].append(value["content_block"])
        elif value["type"] == "content_block_delta":
            assert value["index"] == current, f"no open block for {value}"
            _add_block_delta(message["content"][current], value["delta"])
        elif value["type"] == "content_block_stop":
            assert value["index"] == current, f"no open block for {value}"
            current = None
        elif value["type"] == "message_delta":
            message.update(value["delta"])
            message["usage"].update({name: count for name, count in value["usage"].items() if count is not None})
    assert error or current is None, "a block was never stopped"
    return _message(message, error)


def _add_block_delta(block, delta):
    if delta["type"] in _DELTAS:
        kind, name = _DELTAS[delta["type"]]
        assert block["type"].endswith(kind), f"{delta['type']} in a {block['type']} block"
        block[name] = block.get(name, "") + delta[name]


# Gemini, Vertex and Cloud Code


def _gemini_stream(format, body):
    framed, bare = re.fullmatch(rb"(.*?)(?:(?<=[\r\n])(\{[^\n]*\}\n))?", body, re.DOTALL).groups()
    lines = [line for line in framed.splitlines() if line]
    assert all(line.startswith(b"data:") for line in lines), "Google's SDKs take only data lines"
    datas = [data for _, data in events(framed)]
    assert "[DONE]" not in datas, "[DONE] does not belong in gemini"
    chunks = [json.loads(data) for data in datas]
    result = _gemini(format, chunks)
    assert (bare and json.loads(bare)) == (chunks[-1] if result.error else None), "an error is repeated bare"
    return result


def _gemini(format, chunks):
    result = Result()
    for chunk in chunks:
        assert not result.error, "the stream goes on after an error"
        if "error" in chunk:
            assert not result.stop, "two endings"
            result.error = _error_message(format, chunk)
        else:
            _add_gemini_chunk(result, chunk["response"] if format == "cloudcode" else chunk)
    assert result.stop or result.error, "the answer has neither a finishReason nor an error"
    return result


def _add_gemini_chunk(result, chunk):
    for candidate in chunk.get("candidates", []):
        assert not result.stop, "the stream goes on after its finishReason"
        for part in candidate.get("content", {}).get("parts", []):
            if call := part.get("functionCall"):
                result.calls.append(Call(call.get("id"), call["name"], call.get("args", {})))
            elif part.get("thought"):
                result.reasoning += part.get("text", "")
            else:
                result.text += part.get("text", "")
        if reason := candidate.get("finishReason"):
            stops = {"STOP": "calls" if result.calls else "end", "MAX_TOKENS": "length"}
            result.stop = stops.get(reason, "filtered")
    if chunk.get("promptFeedback", {}).get("blockReason"):
        result.stop = "filtered"
    if usage := chunk.get("usageMetadata"):
        thoughts, cached = usage.get("thoughtsTokenCount", 0), usage.get("cachedContentTokenCount", 0)
        output = usage.get("candidatesTokenCount", 0) + thoughts
        result.usage = Usage(usage.get("promptTokenCount", 0), output, cached, thoughts)
