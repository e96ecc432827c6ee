"""The scenes of the demo, and the servers that play them."""

import json
import os
import queue
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import click

from sseproxy import Config, Gateway
from sseproxy.cli.demo import columns
from sseproxy.cli.demo.provider import FAULTS, scripted_provider
from sseproxy.cli.probe.cases import Case
from sseproxy.cli.probe.fetch import Endpoint
from sseproxy.cli.probe.judge import judge
from sseproxy.core.record import Record
from sseproxy.web.threaded import serving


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
)

_BASE_PATHS = {"openai": "/v1", "responses": "/v1", "anthropic": "", "gemini": ""}
_IN_ASCII = str.maketrans("│─┼…✓✗", "|-+~vx")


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
            _say(*columns.heading("The provider sent", "The client got", width))
            _say(*columns.frames(sent, got, width))
            _say(*columns.verdicts(judge(case, sent), judge(case, got), right_outcome, width))
            logged = textwrap.fill(
                f"  Logged as {_ending(records.get(timeout=30))}", 2 * width, subsequent_indent="    "
            )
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
    with serving(scripted_provider) as provider_port:
        provider_url = f"http://127.0.0.1:{provider_port}"
        providers = {
            f"scripted-{format}": {"format": format, "base_url": provider_url + path}
            for format, path in _BASE_PATHS.items()
        }
        models = {"claude-*": "scripted-anthropic/*", "gemini-*": "scripted-gemini/*", "*": "scripted-openai/*"}
        continued = {f"{name}/cut-once": {"targets": f"{name}/cut-once", "on_cut": "continue"} for name in providers}
        continued["cut-once"] = continued["scripted-openai/cut-once"]
        config = Config.from_dict({"server": {"ledger": False}, "providers": providers, "models": continued | models})
        with serving(Gateway(config, on_complete=on_complete), port=port) as gateway_port:
            yield provider_url, f"http://127.0.0.1:{gateway_port}"


def _ending(record: Record) -> str:
    detail = record.error or ", ".join(record.repairs)
    return f"{record.ending}: {ascii(detail)[1:-1]}" if detail else record.ending


def _say(*lines: str) -> None:
    text = "\n".join(lines)
    click.echo(text if (sys.stdout.encoding or "").lower().startswith("utf") else text.translate(_IN_ASCII))
