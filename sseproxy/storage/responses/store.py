"""Responses and their items by id, each within reach of one owner."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from sseproxy.config import Config
from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError, GatewayError
from sseproxy.core.jsontext import VALUE_BYTES, Hold, Json, check_size, dumps, loads
from sseproxy.formats.responses.history import output_of
from sseproxy.storage.location import Location, RedisAddress, StoreError, UnusableStore, locate, locate_setting
from sseproxy.storage.responses.backends import OVERHEAD, Backend, open_backend
from sseproxy.storage.responses.nodes import MissingNode, Node, Tree, digest, read_lists

DAY = 86400
DEFAULT_FILE = "responses.db"
READ_WAIT = 5.0  # seconds for which a read waits for its owner's earlier ones
READ_NODES = 1000  # at a time, so that other owners get their turns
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


class _OwnerLocks:
    """Lets in one thread of each owner. However many an owner sends, the others then wait for only one."""

    def __init__(self) -> None:
        self._by_owner: WeakValueDictionary[str | None, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    @contextmanager
    def of(self, owner: str | None, timeout: float | None = None) -> Iterator[None]:
        with self._lock:
            lock = self._by_owner.setdefault(owner, threading.Semaphore())
        if not lock.acquire(timeout=timeout):
            message = "Too many of your requests are reading stored responses. Try again shortly."
            raise GatewayError(503, message, retry_after=1)
        try:
            yield
        finally:
            lock.release()


def _uncounted(weight: int) -> None:
    pass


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
        self._read_locks, self._write_locks = _OwnerLocks(), _OwnerLocks()
        self._writing = threading.Lock()  # it has no time-out, since a store that is only busy must lose nothing
        self._is_failing = False
        self._retry_at = 0.0
        self.tidied_at = time.monotonic()

    def keep(self, owner: str | None, response: Json, history: Sequence[bytes]) -> None:
        tree, output = Tree(owner), output_of(response)
        if len(history) + len(output) > MAX_ITEMS:
            log.warning("A response is not stored: its conversation has more than %d items", MAX_ITEMS)
            return
        lists = (history, [dumps(item) for item in output], [dumps(response.get(name)) for name in _REPEATED])
        rest = response | {name: None for name in (*_REPEATED, "output") if name in response}
        root = tree.add(dumps(rest), [tree.add_list(each) for each in lists])
        names = {_name(owner, "item", item["id"]): tree.add(dumps(item)) for item in output if "id" in item}
        self._put(owner, names | {_name(owner, "response", response["id"]): root}, tree)

    def note_holder(self, owner: str | None, ids: Sequence[str], account: Account) -> None:
        tree = Tree(owner)
        node = tree.add(dumps(account))
        self._put(owner, {_name(owner, "holder", id): node for id in ids}, tree)

    def response(
        self, owner: str | None, id: str, hold: Hold = _uncounted, *, with_input: bool = True
    ) -> StoredTurn | Account | None:
        with self._read_locks.of(owner, READ_WAIT):
            if not isinstance(root := self._find(owner, "response", [id], hold).get(id), Node):
                return root
            roots = root.children if with_input else root.children[1:]
            try:
                *inputs, output, repeated = read_lists(roots, partial(self._nodes, hold=hold))
            except MissingNode:
                return None
            history = inputs[0] if with_input else []
            hold(sum(map(len, history)) - sum(map(len, set(history))))  # an item that is repeated was read only once
            for texts in (history, [root.data, *output, *repeated]):
                hold(check_size(b",".join(texts)) * VALUE_BYTES)
            response = loads(root.data)
            pairs = zip(_REPEATED, repeated, strict=True)
            response |= {name: loads(value) for name, value in pairs if name in response}
            return StoredTurn(response | {"output": [loads(item) for item in output]}, history, output)

    def items(self, owner: str | None, ids: Sequence[str], hold: Hold = _uncounted) -> dict[str, bytes | Account]:
        with self._read_locks.of(owner, READ_WAIT):
            found = self._find(owner, "item", ids, hold)
        return {id: each.data if isinstance(each, Node) else each for id, each in found.items()}

    def delete(self, owner: str | None, id: str, output: Sequence[Json] = ()) -> None:
        items = [_name(owner, "item", item["id"]) for item in output if "id" in item]
        with self._write_locks.of(owner), self._writing, self._unreachable_as_503() as backend:
            backend.remove([_name(owner, "response", id), _name(owner, "holder", id), *items])

    def check(self) -> None:
        """Refuses a store that can never be used."""
        if self._is_unused():
            return
        try:
            with closing(self._backend):
                self._prune(self._room())
        except UnusableStore as error:
            raise ConfigError(f"server.stored_responses: {error}") from None
        except StoreError:
            pass  # it may come back, and its first use reports it

    def tidy(self) -> None:
        """Each write removes what has expired. This is for when none comes."""
        try:
            if not self._is_unused():
                with self._writing:
                    self._prune(self._room())
        except StoreError as error:
            self._report(error)

    def close(self) -> None:
        self._backend.close()

    def _find(self, owner: str | None, kind: str, ids: Sequence[str], hold: Hold) -> dict[str, Node | Account]:
        own = {_name(owner, kind, id): id for id in ids}
        held = {_name(owner, "holder", id): id for id in ids}
        with self._unreachable_as_503() as backend:
            digests = backend.named([*own, *held], self._since())
        by_digest = self._nodes(list(set(digests.values())), hold)
        nodes = {name: by_digest[each] for name, each in digests.items() if each in by_digest}
        accounts = {id: Account(*loads(nodes[name].data)) for name, id in held.items() if name in nodes}
        return accounts | {id: nodes[name] for name, id in own.items() if name in nodes}

    def _nodes(self, digests: Sequence[str], hold: Hold) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        with self._unreachable_as_503() as backend:
            for start in range(0, len(digests), READ_NODES):
                batch = digests[start : start + READ_NODES]
                hold(backend.size_of(batch))
                nodes |= backend.nodes(batch)
        return nodes

    def _put(self, owner: str | None, names: dict[str, str], tree: Tree) -> None:
        """After a failure it skips writes for as long as that took, so that a silent store delays few answers."""
        size = sum(len(node.data) + OVERHEAD for node in tree.nodes.values())
        with self._write_locks.of(owner), self._writing:
            if (began := time.monotonic()) < self._retry_at:
                return
            try:
                if size > (room := self._room()) / 2:
                    limits = "stored_responses_bytes, or what Redis can spare"
                    log.warning("A response is not stored: its %d bytes are over half of %d (%s)", size, room, limits)
                    return
                self._backend.put(names, tree.nodes, time.time())
                self._prune(room)
            except StoreError as error:
                failed_at = time.monotonic()
                took = failed_at - began
                self._retry_at = failed_at + took
                self._report(error)
                return
        if self._is_failing:
            self._is_failing = False
            log.warning("Responses are being stored again")

    def _room(self) -> int:
        return self._backend.room(self.server.stored_responses_bytes)

    def _prune(self, room: int) -> None:
        if not self._backend.prune(self._since(), room):
            self.tidied_at = -inf  # the next request removes some more

    def _is_unused(self) -> bool:
        """A file is made only when there is something to keep."""
        path = self.location
        return isinstance(path, Path) and not path.exists() and os.access(path.parent, os.W_OK)

    @contextmanager
    def _unreachable_as_503(self) -> Iterator[Backend]:
        try:
            yield self._backend
        except StoreError as error:
            self._report(error)
            message = "The gateway cannot reach its stored responses. Try again, or send the whole conversation."
            raise GatewayError(503, message, retry_after=1) from None

    def _report(self, error: StoreError) -> None:
        if not self._is_failing:
            self._is_failing = True
            log.warning("Responses cannot be stored or read, and answers go on without that: %s", error)

    def _since(self) -> float:
        return time.time() - min(self.server.stored_responses_days, 100_000) * DAY


def _name(owner: str | None, kind: str, id: str) -> str:
    return digest(dumps([owner, kind, id]))
