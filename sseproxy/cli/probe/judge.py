"""Judges one answer against the rules of its format.

Runs the cases and prints what came of them.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import click
import msgspec

from sseproxy.cli.probe.fetch import Answer, Case, Endpoint, Unreachable

DONE = "[DONE]"

_ENDINGS = {"openai": DONE, "responses": "response.completed", "anthropic": "message_stop", "gemini": "finishReason"}
_ANSWER_FIELDS = {
    "openai": ("choices",),
    "responses": ("output",),
    "anthropic": ("content",),
    "gemini": ("candidates", "promptFeedback"),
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
    verdict = _judge_stream(case.format, text) if case.stream else _judge_json(case.format, text)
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


def _judge_json(format: str, text: str) -> Verdict:
    value = parse(text)
    if value is None:
        if text.lstrip().startswith(("data:", "event:", ":")):
            return _malformed("a stream that nobody asked for")
        return _malformed(f"{DONE} after the JSON" if text.rstrip().endswith(DONE) else "not valid JSON")
    if message := _error(value):
        return _malformed(f"an error with status 200: {message}")
    if not (isinstance(value, dict) and any(name in value for name in _ANSWER_FIELDS[format])):
        return _malformed(f"JSON without `{_ANSWER_FIELDS[format][0]}`")
    return Verdict("whole", "valid JSON, no sentinel")


def _judge_stream(format: str, text: str) -> Verdict:
    *frames, unclosed = re.sub(r"\r\n?", "\n", text).split("\n\n")
    events = [event for frame in frames if (event := _event(frame))]
    if not events:
        return _malformed("no events" if parse(text) is None else "JSON, though a stream was asked for")
    if format != "openai" and any(event and event.data == DONE for event in (*events, _event(unclosed))):
        return _malformed(f"{DONE} does not belong here")
    if _event(unclosed):
        return _malformed("the last event lacks its blank line")
    if message := next(filter(None, (_error(event.value) for event in events)), None):
        return Verdict("error", f"ends in an error: {message}")
    if format == "gemini" and re.search(r"^(?!data:).", "\n".join(frames), re.MULTILINE):
        return _malformed("a line other than data, which Google's SDKs reject")
    if problem := _event_problem(format, events) or _ending_problem(format, events):
        return _malformed(problem)
    return Verdict("whole", f"ends on one {_ending(format, events[-1]) or _ENDINGS[format]}")


def _event(frame: str) -> Event | None:
    names, lines = (re.findall(rf"^{field}: ?(.*)", frame, re.MULTILINE) for field in ("event", "data"))
    data = "\n".join(lines)
    return Event(names[-1] if names else "", data, parse(data)) if lines else None


def _event_problem(format: str, events: list[Event]) -> str | None:
    for event in events:
        if event.data != DONE and not isinstance(event.value, dict):
            return "an event that is not a JSON object"
        if format == "anthropic" and event.name != event.value.get("type"):
            return "an event without its `event:` line, which Anthropic's SDKs skip"
    return None


def _ending_problem(format: str, events: list[Event]) -> str | None:
    name = _ENDINGS[format]
    places = [place for place, event in enumerate(events) if _ending(format, event)]
    gives_reason = any(_gives_reason(event.value) for event in events)
    if not places:
        return f"ends without {name}" if gives_reason else "breaks off before its ending"
    if len(places) > 1:
        return f"{name} sent {len(places)} times"
    # Gemini may report usage in a chunk of its own, after the answer.
    if any(format != "gemini" or event.value.get("candidates") for event in events[places[0] + 1 :]):
        return f"goes on after {name}"
    if format in ("openai", "anthropic") and not gives_reason:
        return f"{name} without a reason for stopping, so the answer may be cut"
    return None


def _ending(format: str, event: Event) -> str | None:
    match format, event.value:
        case "openai", _ if event.data == DONE:
            return DONE
        case "responses", {"type": "response.completed" | "response.incomplete" as name}:
            return str(name)
        case "anthropic", {"type": "message_stop"}:
            return "message_stop"
        case "gemini", {"candidates": [{"finishReason": reason}, *_]} if reason:
            return "finishReason"
        case "gemini", {"promptFeedback": {"blockReason": reason}} if reason:
            return "blockReason"
    return None


def _gives_reason(value: Any) -> bool:
    match value:
        case {"choices": [{"finish_reason": reason}, *_]} | {"delta": {"stop_reason": reason}}:
            return bool(reason)
    return False


_LONGEST_NOTE = 200
_COLUMNS = "{:<11}{:<23}{}  {}"
_HINTS = {
    401: "To send a key, name its variable with --key-env.",
    404: "Check the URL and the model, or pick the formats that this gateway serves with --format.",
}


class Row(NamedTuple):
    format: str
    request: str
    passed: bool
    status: int | None
    note: str


def probe(endpoint: Endpoint, model: str, cases: Iterable[Case]) -> Iterator[Row]:
    """Raises `Unreachable` if the first case finds no server. One that goes away later has failed."""
    for number, case in enumerate(cases):
        try:
            answer = endpoint.ask(case, model)
        except Unreachable as error:
            if number == 0:
                raise
            answer = Answer(broke=f"no connection: {error}")
        outcome, note = judge(case, answer)
        yield Row(case.format, case.label, outcome == "whole", answer.status, _printable(note, endpoint.key))


def print_table(rows: Iterable[Row]) -> bool:
    """Prints each row as it comes, and returns whether all passed."""
    seen: list[Row] = []
    for row in rows:
        if not seen:
            click.secho(_COLUMNS.format("Format", "Request", "Result", "What came back"), bold=True)
        result = click.style("pass  ", fg="green") if row.passed else click.style("FAIL  ", fg="red", bold=True)
        click.echo(_COLUMNS.format(row.format, row.request, result, row.note))
        seen.append(row)
    failed = [row for row in seen if not row.passed]
    click.echo(f"\n{len(failed)} of {len(seen)} failed." if failed else f"\nAll {len(seen)} passed.")
    for status, hint in _HINTS.items():
        if any(row.status == status for row in failed):
            click.echo(hint)
    return not failed


def print_json(rows: Iterable[Row]) -> bool:
    checks = [row._asdict() for row in rows]
    passed = all(check["passed"] for check in checks)
    click.echo(json.dumps({"result": "pass" if passed else "fail", "checks": checks}, indent=2))
    return passed


def print_unreachable(url: str, error: Unreachable, as_json: bool) -> None:
    message = _printable(f"Cannot reach {url}: {error}", None)
    if as_json:
        click.echo(json.dumps({"result": "unreachable", "error": message, "checks": []}, indent=2))
    else:
        click.echo(message, err=True)


def _printable(note: str, key: str | None) -> str:
    """A server's words as one line of ASCII, which cannot steer a terminal, and without the key."""
    if key:
        for spelling in (key, key.replace("/", "\\/"), key.lower()):
            note = note.replace(spelling, "[redacted]")
    line = " ".join(note.split())
    line = line if len(line) <= _LONGEST_NOTE else line[:_LONGEST_NOTE] + "..."
    return line.encode("unicode_escape").decode()
