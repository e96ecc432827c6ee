"""Responses and their items by id, each within reach of one client key."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from sseproxy.config import Config
from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError, GatewayError
from sseproxy.core.jsontext import Json, dumps, loads
from sseproxy.formats.responses.history import output_of
from sseproxy.storage.location import Location, RedisAddress, StoreError, UnusableStore, locate, locate_setting
from sseproxy.storage.responses.backends import Backend, open_backend
from sseproxy.storage.responses.nodes import MissingNode, Node, Tree, digest, read_lists

DAY = 86400
DEFAULT_FILE = "responses.db"
TIDY_SECONDS = 3600
MAX_ITEMS = 20_000  # in one conversation; others wait while it is written
_REPEATED = ("instructions", "tools")  # large, and mostly the same in each turn

log = logging.getLogger("sseproxy")


class Account(NamedTuple):
    """A provider and the name of one of its keys."""

    provider: str
    key_name: str | None


class StoredTurn(NamedTuple):
    response: Json
    input: list[bytes]  # all that the model saw, earlier turns included
    output: list[bytes]


def responses_location(config: Config) -> Location:
    """None if nothing is to be kept."""
    server, setting = config.server, config.server.stored_responses
    if isinstance(setting, str):
        return locate_setting("stored_responses", setting, server, config.folder, config.secrets)
    if not setting:
        return None
    ledger = locate(server, config.folder, config.secrets)
    if isinstance(ledger, Path):
        return ledger.with_name(DEFAULT_FILE if ledger.name != DEFAULT_FILE else f"stored-{DEFAULT_FILE}")
    return ledger or config.folder / DEFAULT_FILE


class Store:
    """An id gives what the gateway kept, or the `Account` that holds it. Reading raises a 503 if the store fails."""

    def __init__(self, location: Path | RedisAddress, server: Server) -> None:
        self.location, self.server = location, server
        self._backend = open_backend(location)
        self._failing = False
        self._retry_at = 0.0
        self.tidy_at = time.monotonic() + TIDY_SECONDS

    def keep(self, owner: str | None, response: Json, history: Sequence[bytes]) -> None:
        tree, output = Tree(), output_of(response)
        if len(history) + len(output) > MAX_ITEMS:
            log.warning("A response is not stored: its conversation has more than %d items", MAX_ITEMS)
            return
        lists = (history, [dumps(item) for item in output], [dumps(response.get(name)) for name in _REPEATED])
        rest = response | {name: None for name in (*_REPEATED, "output") if name in response}
        root = tree.add(dumps(rest), [tree.add_list(each) for each in lists])
        names = {_name(owner, "item", item["id"]): tree.add(dumps(item)) for item in output if "id" in item}
        if (size := sum(len(node.data) for node in tree.nodes.values())) > self.server.stored_responses_bytes / 2:
            log.warning("A response is not stored: its %d bytes are over half of stored_responses_bytes", size)
            return
        self._put(names | {_name(owner, "response", response["id"]): root}, tree)

    def note_holder(self, owner: str | None, ids: Sequence[str], account: Account) -> None:
        tree = Tree()
        self._put(dict.fromkeys((_name(owner, "holder", id) for id in ids), tree.add(dumps(account))), tree)

    def response(self, owner: str | None, id: str) -> StoredTurn | Account | None:
        if not isinstance(root := self._find(owner, "response", [id]).get(id), Node):
            return root
        try:
            with self._reading() as backend:
                history, output, repeated = read_lists(root.children, backend.nodes)
        except MissingNode:
            return None
        response = loads(root.data)
        response |= {name: loads(value) for name, value in zip(_REPEATED, repeated, strict=True) if name in response}
        return StoredTurn(response | {"output": [loads(item) for item in output]}, history, output)

    def items(self, owner: str | None, ids: Sequence[str]) -> dict[str, bytes | Account]:
        found = self._find(owner, "item", ids)
        return {id: each.data if isinstance(each, Node) else each for id, each in found.items()}

    def delete(self, owner: str | None, id: str, output: Sequence[Json] = ()) -> None:
        items = [_name(owner, "item", item["id"]) for item in output if "id" in item]
        with self._reading() as backend:
            backend.remove([_name(owner, "response", id), _name(owner, "holder", id), *items])

    def check(self) -> None:
        """Refuse a store that can never be used."""
        if self._is_unused():
            return
        try:
            with closing(self._backend):
                self._prune()
        except UnusableStore as error:
            raise ConfigError(f"server.stored_responses: {error}") from None
        except StoreError:
            pass  # it may come back, and its first use reports it

    def tidy(self) -> None:
        """Each write removes what has expired. This is for when none comes."""
        try:
            if not self._is_unused():
                self._prune()
        except StoreError as error:
            self._report(error)

    def close(self) -> None:
        self._backend.close()

    def _find(self, owner: str | None, kind: str, ids: Sequence[str]) -> dict[str, Node | Account]:
        own, held = ({_name(owner, each, id): id for id in ids} for each in (kind, "holder"))
        with self._reading() as backend:
            nodes = backend.named([*own, *held], self._since())
        accounts = {id: Account(*loads(nodes[name].data)) for name, id in held.items() if name in nodes}
        return accounts | {id: nodes[name] for name, id in own.items() if name in nodes}

    def _put(self, names: dict[str, str], tree: Tree) -> None:
        """After a failure it skips writes for as long as that took, so that a silent store delays few answers."""
        if (began := time.monotonic()) < self._retry_at:
            return
        try:
            self._backend.put(names, tree.nodes, time.time())
            self._prune()
        except StoreError as error:
            failed_at = time.monotonic()
            took = failed_at - began
            self._retry_at = failed_at + took
            self._report(error)
            return
        if self._failing:
            self._failing = False
            log.warning("Responses are being stored again")

    def _prune(self) -> None:
        if not self._backend.prune(self._since(), self.server.stored_responses_bytes):
            self.tidy_at = 0  # the next request removes some more

    def _is_unused(self) -> bool:
        """A file is made only when there is something to keep."""
        path = self.location
        return isinstance(path, Path) and not path.exists() and os.access(path.parent, os.W_OK)

    @contextmanager
    def _reading(self) -> Iterator[Backend]:
        try:
            yield self._backend
        except StoreError as error:
            self._report(error)
            message = "The gateway cannot reach its stored responses. Try again, or send the whole conversation."
            raise GatewayError(503, message, retry_after=1) from None

    def _report(self, error: StoreError) -> None:
        if not self._failing:
            self._failing = True
            log.warning("Responses cannot be stored or read, and answers go on without that: %s", error)

    def _since(self) -> float:
        return time.time() - min(self.server.stored_responses_days, 100_000) * DAY


def _name(owner: str | None, kind: str, id: str) -> str:
    return digest(dumps([owner, kind, id]))
