"""Keeps the four bodies of a request in one file that only its owner can read."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Record
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.framing.frame import Piece, joined
from sseproxy.gate.converters import ReplyPlan
from sseproxy.monitoring.log import logger
from sseproxy.upstream.reader import ResponseReader

VERSION = 1
_SPARE = 4096  # kept past the limit until secrets are out, so that the limit cannot cut one in two


class Body(Struct):
    text: str = ""  # bytes that are not UTF-8 stand as lone surrogates
    truncated: bool = False

    @property
    def data(self) -> bytes:
        return self.text.encode(errors="surrogateescape")


class CapturedCall(Struct, kw_only=True):
    """One request to a provider. The fields before the bodies are what a replay needs."""

    format: str
    issuer: str
    asked_stream: bool
    status: int | None
    provider_out: Body
    provider_in: Body


class CaptureFile(Struct, kw_only=True):
    """Later releases must open this. A new field needs a default, and any other change a new version."""

    sseproxy_capture: int
    record: Record
    array: bool
    wants_usage: bool
    choices: int
    client_in: Body
    calls: list[CapturedCall]
    client_out: Body
    echoed: Json = {}


class _ProviderCall(NamedTuple):
    plan: ReplyPlan
    reader: ResponseReader
    sent: bytearray
    received: bytearray


class Capture:
    """Follows one request's bytes. `secrets_now` gives what must be masked."""

    def __init__(self, folder: Path, limit: int, secrets_now: Callable[[], tuple[str, ...]]) -> None:
        self._folder, self._limit, self._secrets_now = folder, limit, secrets_now
        self._client_in, self._client_out = bytearray(), bytearray()
        self._calls: list[_ProviderCall] = []

    def client_asked(self, body: bytes) -> None:
        self._add(self._client_in, body)

    def provider_asked(self, plan: ReplyPlan, body: bytes, reader: ResponseReader) -> None:
        call = _ProviderCall(plan, reader, sent=bytearray(), received=bytearray())
        self._add(call.sent, body)
        self._calls.append(call)

    def provider_said(self, piece: Piece) -> None:
        if self._calls:
            self._add(self._calls[-1].received, joined(piece))

    def client_told(self, data: bytes) -> None:
        self._add(self._client_out, data)

    def save(self, asked: ClientRequest, record: Record) -> None:
        if not self._client_in:  # refused unread, as a stranger's request is, which must not fill the disk
            return
        calls = [
            CapturedCall(
                format=plan.upstream.wire.name,
                issuer=plan.issuer,
                asked_stream=plan.asked_stream,
                status=reader.status,
                provider_out=self._body(sent),
                provider_in=self._body(received),
            )
            for plan, reader, sent, received in self._calls
        ]
        file = CaptureFile(
            sseproxy_capture=VERSION,
            record=record,
            array=asked.array,
            wants_usage=asked.wants_usage,
            choices=asked.choices,
            echoed=asked.echoed,
            client_in=self._body(self._client_in),
            calls=calls,
            client_out=self._body(self._client_out),
        )
        content = self._masked(json.dumps(msgspec.to_builtins(file), indent=1).encode())  # the record too
        path = self._folder / f"{record.id}.json"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(path, "xb", opener=_owner_only) as saved:
                saved.write(content + b"\n")
        except OSError as error:
            logger.warning("The capture of request %s was not saved: %s", record.id, error)
            with suppress(OSError):
                path.unlink()

    def _add(self, kept: bytearray, data: bytes) -> None:
        kept += data[: self._limit + _SPARE - len(kept)]

    def _body(self, kept: bytearray) -> Body:
        data = self._masked(bytes(kept))
        return Body(data[: self._limit].decode(errors="surrogateescape"), len(data) > self._limit)

    def _masked(self, data: bytes) -> bytes:
        for secret in self._secrets_now():
            in_json = json.dumps(secret)[1:-1]
            for spelled in in_json.replace("/", "\\/"), in_json, secret:
                data = data.replace(spelled.encode(), b"*" * len(spelled))
        return data


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
