"""Plays the demo's scenes. Each shows what the provider sent beside what the client got, and marks the changes."""

import json
import os
import queue
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

import click

from sseproxy import Config, Gateway
from sseproxy.cli.demo.provider import FAULTS, PIECES, FaultyProvider
from sseproxy.cli.probe.fetch import Answer, Case, Endpoint
from sseproxy.cli.probe.judge import Verdict, judge, parse
from sseproxy.core.record import Record
from sseproxy.web.threaded import serving

_SHOWN_FIELDS = ("error", "content", "text", "finish_reason", "stop_reason", "role")

_FORMATS = ("openai", "responses", "anthropic", "gemini")
_IN_ASCII = str.maketrans("│─┼…✓✗", "|-+~vx")


class Scene(NamedTuple):
    title: str
    harm: str
    case: Case
    fault: str
    right_outcome: str = "whole"


SCENES = (
    Scene("A missing [DONE]", "An OpenAI client can hang waiting for it.", Case("openai", True), "missing-done"),
    Scene("A doubled [DONE]", "A stream must end exactly once.", Case("openai", True), "extra-done"),
    Scene(
        "A [DONE] after message_stop",
        "It is OpenAI's sentinel, and no other format has it.",
        Case("anthropic", True),
        "extra-done",
    ),
    Scene("A [DONE] on a JSON body", "The body no longer parses.", Case("openai", None), "extra-done"),
    Scene("A cut stream", "SDKs return half an answer as if it were whole.", Case("openai", True), "cut", "error"),
    Scene(
        "A cut stream that ends whole",
        'With on_cut = "continue", a second call gets the rest.',
        Case("openai", True),
        "cut-once",
    ),
    Scene(
        "An empty answer in a clean 200",
        "An agent exits with nothing done. The gateway asks its fallback.",
        Case("openai", True),
        "empty",
    ),
)


def show() -> None:
    records: queue.SimpleQueue[Record] = queue.SimpleQueue()
    width = min(max((shutil.get_terminal_size().columns - 3) // 2, 38), 48)
    _say(click.style("sseproxy demo: the real gateway in front of a scripted provider", bold=True))
    _say("No model, key or network is used. The provider's faults are deliberate.")
    _say("The gateway dropped what is marked -, and added what is marked +.")
    with _gateway(records.put) as (provider_url, gateway_url):
        for number, (title, harm, case, fault, right_outcome) in enumerate(SCENES, 1):
            sent = Endpoint(provider_url).ask(case, fault)
            got = Endpoint(gateway_url).ask(case, f"scripted-{case.format}/{fault}")
            _say("", click.style(f"{number}. {title}", bold=True) + f"  ({case.format}, {case.label})")
            _say(f"   {harm}", "")
            _say(*_heading("The provider sent", "The client got", width))
            _say(*_frames(sent, got, width))
            _say(*_verdicts(_verdict(case, sent), _verdict(case, got), right_outcome, width))
            record = records.get(timeout=30)
            logged = textwrap.fill(f"  Logged as {_ending(record)}", 2 * width, subsequent_indent="    ")
            _say(click.style(logged, dim=True))
    _say("", "JSON is shortened here. To try it with curl or an SDK: sseproxy demo --serve")


def stay_up(port: int) -> None:
    def log(record: Record) -> None:
        _say(f"{record.status} {record.client_format} {record.model!a} {_ending(record)}")

    with _gateway(log, port) as (_, url), suppress(KeyboardInterrupt):
        body = {"model": "cut", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
        _say(click.style(f"sseproxy demo is listening on {url}", bold=True))
        _say("The provider is scripted: any key, model and prompt get the same answer.")
        _say("Try a stream that it cuts short, and see the gateway end it with an error:", "")
        _say(f"  curl -N {url}/v1/chat/completions -H 'content-type: application/json' \\")
        _say(f"    -d '{json.dumps(body)}'", "", "These model names make the provider misbehave:", "")
        _say(*(f"  {name:<14}{effect}" for name, effect in FAULTS.items()), "")
        _say("It speaks openai unless the name picks a format, as in scripted-anthropic/cut.")
        _say("Press Ctrl+C to stop.", "")
        while True:
            time.sleep(60)


@contextmanager
def _gateway(on_complete: Callable[[Record], None], port: int = 0) -> Iterator[tuple[str, str]]:
    """Yields the URLs of the provider and of the gateway."""
    os.environ["no_proxy"] = "*"  # the gateway would otherwise reach the provider through the user's proxy
    with FaultyProvider() as provider:
        gateway = Gateway(_config(provider), on_complete=on_complete)
        with serving(gateway, port=port) as gateway_port:
            yield provider.url, f"http://127.0.0.1:{gateway_port}"


def _config(provider: FaultyProvider) -> Config:
    providers = {f"scripted-{format}": provider.table(format) for format in _FORMATS}
    prefixes = {"": "scripted-openai"} | {f"{name}/": name for name in providers}
    models: dict[str, Any] = {}
    for prefix, name in prefixes.items():
        models[f"{prefix}cut-once"] = {"targets": f"{name}/cut-once", "on_cut": "continue"}
        models[f"{prefix}empty"] = [f"{name}/empty", f"{name}/fallback"]
    models |= {"claude-*": "scripted-anthropic/*", "gemini-*": "scripted-gemini/*", "*": "scripted-openai/*"}
    return Config.from_dict({"server": {"ledger": False}, "providers": providers, "models": models})


def _verdict(case: Case, answer: Answer) -> Verdict:
    """`check` judges only how an answer ends, so it would pass an empty one."""
    verdict = judge(case, answer)
    if verdict.outcome == "whole" and PIECES[0].encode() not in answer.body:
        return Verdict("malformed", "ends well, but says nothing")
    return verdict


def _ending(record: Record) -> str:
    detail = record.error or ", ".join(record.repairs)
    return f"{record.ending}: {ascii(detail)[1:-1]}" if detail else record.ending


def _say(*lines: str) -> None:
    text = "\n".join(lines)
    click.echo(text if (sys.stdout.encoding or "").lower().startswith("utf") else text.translate(_IN_ASCII))


class Cell(NamedTuple):
    text: str = ""
    mark: str = " "
    colour: str | None = None


def _heading(left: str, right: str, width: int) -> Iterator[str]:
    yield f"  {click.style(left.ljust(width - 2), bold=True)} │   {click.style(right, bold=True)}"
    yield _rule(width)


def _frames(sent: Answer, got: Answer, width: int) -> Iterator[str]:
    """Frames are compared in full, and shortened only for display."""
    left, right = _parts(sent), _parts(got)
    for change, left_from, left_to, right_from, right_to in SequenceMatcher(None, left, right).get_opcodes():
        removed, added = ((), ()) if change == "equal" else (("-", "red"), ("+", "green"))
        left_cells = [Cell(_shortened(part), *removed) for part in left[left_from:left_to]]
        right_cells = [Cell(_shortened(part), *added) for part in right[right_from:right_to]]
        for pair in zip_longest(left_cells, right_cells, fillvalue=Cell()):
            yield from _row(*pair, width)


def _verdicts(sent: Verdict, got: Verdict, right_outcome: str, width: int) -> Iterator[str]:
    def cell(verdict: Verdict) -> Cell:
        note = "ends in an error, which SDKs raise" if verdict.outcome == "error" else verdict.note
        return Cell(note, "✓", "green") if verdict.outcome == right_outcome else Cell(note, "✗", "red")

    yield _rule(width)
    yield from _row(cell(sent), cell(got), width)


def _rule(width: int) -> str:
    return "┼".join(["─" * (width + 1)] * 2)


def _row(left: Cell, right: Cell, width: int) -> Iterator[str]:
    def lines(cell: Cell) -> list[str]:
        wrapped = textwrap.wrap(cell.text, width, initial_indent=f"{cell.mark} ", subsequent_indent="    ")
        return [click.style(line, fg=cell.colour) + " " * (width - len(line)) for line in wrapped]

    for pair in zip_longest(lines(left), lines(right), fillvalue=" " * width):
        yield " │ ".join(pair).rstrip()


def _parts(answer: Answer) -> list[str]:
    parts = (part.strip() for part in answer.body.decode().split("\n\n"))
    return [f"{answer.status} {answer.media_type}", *filter(None, parts)]


def _shortened(part: str) -> str:
    if part.startswith("event:"):
        return part.partition("\n")[0]
    prefix, brace, rest = part.partition("{")
    fields = dict(_text_fields(parse(brace + rest)))
    name = next((name for name in _SHOWN_FIELDS if fields.get(name)), None)
    return f'{prefix}{{…"{name}": {json.dumps(fields[name])}…}}' if name else part


def _text_fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields every field that holds text, at any depth."""
    match value:
        case {"error": {"message": message}}:
            yield "error", message
        case dict():
            for name, each in value.items():
                yield from [(name, each)] if isinstance(each, str) else _text_fields(each)
        case list():
            for each in value:
                yield from _text_fields(each)
