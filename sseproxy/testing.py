"""A scripted provider on loopback, for the tests of a program that calls models."""

import json
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil, inf
from typing import Any, Self

from msgspec import Raw
from werkzeug import Request, Response

from sseproxy.config import Config
from sseproxy.core.errors import CallerError, ProviderError
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, as_object, dumps
from sseproxy.core.model import Call, Part, Text
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import ClientRequest, Format, Writer
from sseproxy.formats.registry import FORMATS
from sseproxy.server.host import has_left
from sseproxy.web.responses import error_response
from sseproxy.web.threaded import serving

__all__ = ["FakeProvider"]

_BASE_PATHS = {"openai": "/v1", "responses": "/v1", "anthropic": "", "gemini": ""}
_ROUTES = {
    "openai": r"/v1/chat/completions",
    "responses": r"/v1/responses",
    "anthropic": r"/v1/messages",
    "gemini": r"/v1\w*/models/(?P<model>.+):(generateContent|(?P<stream>streamGenerateContent))",
}
_PRICE = {"input": 3, "output": 15}  # dollars per million tokens
_BYTES_PER_TOKEN = 4

Pause = float | threading.Event  # so many seconds, or until it is set
Step = str | Pause
Writes = Iterator[bytes | Pause]


@dataclass(frozen=True)
class Turn:
    """What the provider does with one call."""

    steps: tuple[Step, ...] = ()
    calls: tuple[tuple[str, Json], ...] = ()
    is_cut: bool = False
    refusal: CallerError | ProviderError | None = None


class FakeProvider:
    """Each of `says`, `calls`, `refuses` and `cuts` scripts one call, in order. With `repeat`, the script is a loop.

    It listens from the moment that it is made until it is closed. `format` is the one that `config` asks it in.
    """

    def __init__(self, format: str = "openai", *, repeat: bool = False) -> None:
        self.requests: list[dict[str, Any]] = []  # the bodies; Gemini's hold `model` and `stream` too
        self.hang_ups = 0  # calls whose caller left during a pause
        self._format, self._repeat = _checked_format(format), repeat
        self._script: deque[Turn] = deque()
        self._lock = threading.Lock()
        self._is_closed = False
        self._server = ExitStack()
        port = self._server.enter_context(serving(Request.application(self._respond)))
        self.url = f"http://127.0.0.1:{port}"

    def says(self, *steps: Step, pace: float = 0) -> Self:
        """A whole answer. Each text is one piece, a number is a pause in seconds, and an event a pause until it is set.

        No text makes an empty answer. With `pace`, the text comes word by word, so many seconds apart.
        """
        return self._add(Turn(_paced(steps, pace)))

    def calls(self, *calls: tuple[str, Mapping[str, Any]], text: str = "") -> Self:
        """An answer that calls tools, each given as its name and its arguments."""
        return self._add(Turn((text,) if text else (), tuple((name, dict(arguments)) for name, arguments in calls)))

    def refuses(
        self, status: int, message: str = "The fake provider refuses.", retry_after: float | None = None
    ) -> Self:
        if not 400 <= status <= 599:
            raise ValueError(f"a refusal needs a status from 400 to 599, not {status}")
        return self._add(Turn(refusal=ProviderError(status, message, retry_after=retry_after)))

    def cuts(self, *steps: Step, pace: float = 0) -> Self:
        """As `says`, but the answer breaks off after the last step."""
        return self._add(Turn(_paced(steps, pace), is_cut=True))

    def table(self, format: str | None = None) -> dict[str, Any]:
        """Its entry under `[providers]`, for a configuration of your own."""
        format = _checked_format(format or self._format)
        return {"format": format, "base_url": self.url + _BASE_PATHS[format]}

    def config(self, **tables: Mapping[str, Any]) -> Config:
        """Every model name leads to the provider `fake`, and has a price. `tables` add to that, as `server={...}`."""
        own: Json = {"providers": {"fake": self.table()}, "models": {"*": "fake/*"}, "prices": {"fake/*": _PRICE}}
        return Config.from_dict({name: {**own.get(name, {}), **tables.get(name, {})} for name in {*own, *tables}})

    def close(self) -> None:
        self._is_closed = True
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, turn: Turn) -> Self:
        self._script.append(turn)
        return self

    def _turn_for(self, body: Json) -> Turn:
        with self._lock:
            self.requests.append(body)
            if not self._script:
                return Turn(refusal=CallerError(400, f"The fake provider has no script for call {len(self.requests)}."))
            turn = self._script.popleft()
            if self._repeat:
                self._script.append(turn)
            return turn

    def _new_id(self) -> str:
        return secrets.token_hex(8)

    def _respond(self, request: Request) -> Response:
        body = as_object(request.data)
        for name, route in _ROUTES.items():
            if body is not None and (found := re.fullmatch(route, request.path)):
                if in_path := found.groupdict():
                    body |= {"model": in_path["model"], "stream": bool(in_path["stream"])}
                return self._answer(request, FORMATS[name], body)
        return error_response(FORMATS[self._format], CallerError(404, "The fake provider only generates answers."))

    def _answer(self, request: Request, format: Format, body: Json) -> Response:
        turn = self._turn_for(body)
        if turn.refusal:
            return error_response(format, turn.refusal)
        asked = ClientRequest(
            id=self._new_id(),
            model=str(body.get("model")),
            stream=body.get("stream") is True,
            wants_usage=bool((body.get("stream_options") or {}).get("include_usage")),
            fields={name: Raw(dumps(value)) for name, value in body.items()},
        )
        prompt_bytes = len(dumps(body.get(format.wire.history_field)))
        writer, reply = format.writer(format.wire, asked), _reply(turn, asked, prompt_bytes)
        writes = _stream(turn, reply, writer) if asked.stream else _body(turn, reply, writer)
        media_type = "text/event-stream" if asked.stream else "application/json"
        return Response(self._played(writes, request), content_type=media_type)

    def _played(self, writes: Writes, request: Request) -> Iterator[bytes]:
        for write in writes:
            if isinstance(write, bytes):
                yield write
            elif not self._wait(write, request):
                return

    def _wait(self, pause: Pause, request: Request) -> bool:
        """Waits out the pause, and says whether there is still somebody to answer."""
        if isinstance(pause, threading.Event):
            over, until = pause, inf
        else:
            over, until = threading.Event(), time.monotonic() + pause
        while (left := until - time.monotonic()) > 0 and not over.wait(min(left, 0.02)):
            if self._is_closed:
                return False
            if has_left(request.environ["werkzeug.socket"]):
                with self._lock:
                    self.hang_ups += 1
                return False
        return True


def _checked_format(format: str) -> str:
    if format not in _BASE_PATHS:
        raise ValueError(f"{format!r} is not a format; use one of {', '.join(_BASE_PATHS)}")
    return format


def _paced(steps: tuple[Step, ...], pace: float) -> tuple[Step, ...]:
    paced: list[Step] = []
    for step in steps:
        if not isinstance(step, str | int | float | threading.Event):
            raise TypeError(f"a step is text, a number of seconds or a threading.Event, not {type(step).__name__}")
        if pace and isinstance(step, str):
            for word in re.findall(r"\S+\s*|\s+", step):
                paced += [pace, word]
        elif step:
            paced.append(step)
    return tuple(paced)


def _reply(turn: Turn, asked: ClientRequest, prompt_bytes: int) -> Reply:
    text = "".join(step for step in turn.steps if isinstance(step, str))
    parts: list[Part] = [Text(text=text)] if text else []
    for number, (name, arguments) in enumerate(turn.calls):
        parts.append(Call(id=f"call_{asked.id}_{number}", name=name, text=json.dumps(arguments), input=arguments))
    answer_bytes = sum(len(part.text.encode()) for part in parts)
    tokens = Tokens(input=ceil(prompt_bytes / _BYTES_PER_TOKEN), output=ceil(answer_bytes / _BYTES_PER_TOKEN))
    start = Start(model=asked.model, tokens=Tokens(input=tokens.input))
    return Reply(start, parts, Finish(reason="tools" if turn.calls else "stop", tokens=tokens))


def _stream(turn: Turn, reply: Reply, writer: Writer) -> Writes:
    text = [part for part in reply.parts if isinstance(part, Text)]
    yield writer.event(reply.start) + b"".join(writer.event(BlockStart(part)) for part in text)
    for step in turn.steps:
        yield writer.event(Delta(step)) if isinstance(step, str) else step
    if turn.is_cut:
        return
    events: list[Event] = [BlockEnd(part) for part in text]
    for call in reply.parts[len(text) :]:
        events += [BlockStart(call), Delta(call.text), BlockEnd(call)]
    yield b"".join(map(writer.event, events)) + writer.finish(reply.finish)


def _body(turn: Turn, reply: Reply, writer: Writer) -> Writes:
    yield from (step for step in turn.steps if not isinstance(step, str))
    body = dumps(writer.body(reply))
    yield body[: len(body) // 2] if turn.is_cut else body
