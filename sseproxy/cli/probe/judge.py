"""Judges one answer against the rules of its format."""

import re
from typing import Any, Literal, NamedTuple

import msgspec

from sseproxy.cli.probe.fetch import Answer, Case

DONE = "[DONE]"


class Rules(NamedTuple):
    """What the clients of one format rely on."""

    ending: str
    answer_fields: tuple[str, ...]  # a JSON answer has one of these
    needs_reason: bool = False  # the ending gives no stop reason, so an earlier event must
    named_events: bool = False  # each event needs its `event:` line
    data_lines_only: bool = False
    usage_may_follow: bool = False  # a chunk without an answer may come after the ending


_RULES = {
    "openai": Rules(DONE, ("choices",), needs_reason=True),
    "responses": Rules("response.completed", ("output",)),
    "anthropic": Rules("message_stop", ("content",), needs_reason=True, named_events=True),
    "gemini": Rules("finishReason", ("candidates", "promptFeedback"), data_lines_only=True, usage_may_follow=True),
}


class Verdict(NamedTuple):
    outcome: Literal["whole", "error", "malformed"]  # "error": the client is told that there is no answer
    note: str  # may quote the server


class Event(NamedTuple):
    name: str
    data: str
    value: Any  # None if the data is not JSON


def judge(case: Case, answer: Answer) -> Verdict:
    text = answer.body.decode("utf-8-sig", "replace")
    if answer.status is None:
        return _malformed(str(answer.broke))
    if answer.status != 200:
        message = _error(parse(text)) or text
        return Verdict("error", f"HTTP {answer.status}: {message}".removesuffix(": "))
    rules = _RULES[case.format]
    verdict = _judge_stream(rules, text) if case.stream else _judge_json(rules, text)
    problems = [answer.broke] if answer.broke else []
    if answer.media_type != ("text/event-stream" if case.stream else "application/json"):
        problems.append(f"labelled {answer.media_type}" if answer.media_type else "no content type")
    if not problems:
        return verdict
    return _malformed("; ".join(problems if verdict.outcome == "whole" else [verdict.note, *problems]))


def parse(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None


def _malformed(note: str) -> Verdict:
    return Verdict("malformed", note)


def _error(value: Any) -> str | None:
    match value:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"type": "error", "message": message}:
            return str(message) or "no message"
        case {"type": "response.failed", "response": response}:
            return _error(response) or "no message"
        case {"error": dict()} | {"type": "error" | "response.failed"}:
            return "no message"
    return None


def _judge_json(rules: Rules, text: str) -> Verdict:
    value = parse(text)
    if value is None:
        if text.lstrip().startswith(("data:", "event:", ":")):
            return _malformed("a stream that nobody asked for")
        return _malformed(f"{DONE} after the JSON" if text.rstrip().endswith(DONE) else "not valid JSON")
    if message := _error(value):
        return _malformed(f"an error with status 200: {message}")
    if not (isinstance(value, dict) and any(name in value for name in rules.answer_fields)):
        return _malformed(f"JSON without `{rules.answer_fields[0]}`")
    return Verdict("whole", "valid JSON, no sentinel")


def _judge_stream(rules: Rules, text: str) -> Verdict:
    *frames, unclosed = re.sub(r"\r\n?", "\n", text).split("\n\n")
    events = [event for frame in frames if (event := _event(frame))]
    if not events:
        return _malformed("no events" if parse(text) is None else "JSON, though a stream was asked for")
    if rules.ending != DONE and any(event and event.data == DONE for event in (*events, _event(unclosed))):
        return _malformed(f"{DONE} does not belong here")
    if _event(unclosed):
        return _malformed("the last event lacks its blank line")
    if message := next(filter(None, (_error(event.value) for event in events)), None):
        return Verdict("error", f"ends in an error: {message}")
    if rules.data_lines_only and re.search(r"^(?!data:).", "\n".join(frames), re.MULTILINE):
        return _malformed("a line other than data, which Google's SDKs reject")
    if problem := _event_problem(rules, events) or _ending_problem(rules, events):
        return _malformed(problem)
    return Verdict("whole", f"ends on one {_ending(rules, events[-1]) or rules.ending}")


def _event(frame: str) -> Event | None:
    names, lines = (re.findall(rf"^{field}: ?(.*)", frame, re.MULTILINE) for field in ("event", "data"))
    data = "\n".join(lines)
    return Event(names[-1] if names else "", data, parse(data)) if lines else None


def _event_problem(rules: Rules, events: list[Event]) -> str | None:
    for event in events:
        if event.data != DONE and not isinstance(event.value, dict):
            return "an event that is not a JSON object"
        if rules.named_events and event.name != event.value.get("type"):
            return "an event without its `event:` line, which Anthropic's SDKs skip"
    return None


def _ending_problem(rules: Rules, events: list[Event]) -> str | None:
    name = rules.ending
    places = [place for place, event in enumerate(events) if _ending(rules, event)]
    gives_reason = any(_gives_reason(event.value) for event in events)
    if not places:
        return f"ends without {name}" if gives_reason else "breaks off before its ending"
    if len(places) > 1:
        return f"{name} sent {len(places)} times"
    later = events[places[0] + 1 :]
    if rules.usage_may_follow:
        later = [event for event in later if event.value.get("candidates")]
    if later:
        return f"goes on after {name}"
    if rules.needs_reason and not gives_reason:
        return f"{name} without a reason for stopping, so the answer may be cut"
    return None


def _ending(rules: Rules, event: Event) -> str | None:
    match rules.ending, event.value:
        case "[DONE]", _ if event.data == DONE:
            return DONE
        case "response.completed", {"type": "response.completed" | "response.incomplete" as name}:
            return str(name)
        case "message_stop", {"type": "message_stop"}:
            return "message_stop"
        case "finishReason", {"candidates": [{"finishReason": reason}, *_]} if reason:
            return "finishReason"
        case "finishReason", {"promptFeedback": {"blockReason": reason}} if reason:
            return "blockReason"
    return None


def _gives_reason(value: Any) -> bool:
    match value:
        case {"choices": [{"finish_reason": reason}, *_]} | {"delta": {"stop_reason": reason}}:
            return bool(reason)
    return False
