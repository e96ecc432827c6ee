"""Lists as trees of nodes that are named by their content, so that what two lists share is stored once.

A list is cut into runs where an item's own digest says so, not at fixed places. A conversation that has grown, lost its
first turns or changed its system prompt therefore shares all but a few nodes with the turn before.
"""

from base64 import urlsafe_b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

_LAST_IN_RUN = tuple("ABCDEFGH")  # one digest in eight begins so
_MAX_RUN = 32
_TAG_LENGTH = 8
DIGEST_LENGTH = 24


class Node(NamedTuple):
    data: bytes
    children: tuple[str, ...] = ()


class MissingNode(Exception):
    """A node was deleted while its tree was being read."""


def digest(data: bytes) -> str:
    return urlsafe_b64encode(sha256(data).digest()[:18]).decode()


class Tree:
    """Collects nodes, each after its children.

    Each name ends in its owner's tag, so owners share no node, and what each one holds can be counted.
    Nodes of version 1 have no tag, and count as one more owner's.
    """

    def __init__(self, owner: str | None) -> None:
        self.nodes: dict[str, Node] = {}
        self._tag = digest(repr(owner).encode())[:_TAG_LENGTH]

    def add(self, data: bytes, children: Sequence[str] = ()) -> str:
        name = digest("".join(children).encode() + b"\n" + data) + self._tag
        self.nodes.setdefault(name, Node(data, tuple(children)))
        return name

    def add_list(self, items: Sequence[bytes]) -> str:
        level = [self.add(item) for item in items]
        while len(level) > 1:
            level = [self.add(b"", run) for run in _runs(level)]
        return level[0] if level else self.add(b"")


def _runs(level: list[str]) -> Iterator[list[str]]:
    run: list[str] = []
    for name in level:
        run.append(name)
        if len(run) == _MAX_RUN or (len(run) > 1 and name.startswith(_LAST_IN_RUN)):
            yield run
            run = []
    if run:
        yield run


def read_lists(roots: Sequence[str], fetch: Callable[[Sequence[str]], Mapping[str, Node]]) -> list[list[bytes]]:
    """The items under each root, with one call of `fetch` for each level."""
    nodes: dict[str, Node] = {}
    wanted = set(roots)
    while wanted:
        if len(found := fetch(list(wanted))) < len(wanted):
            raise MissingNode
        nodes |= found
        wanted = {child for node in found.values() for child in node.children} - nodes.keys()
    return [list(_items(root, nodes)) for root in roots]


def _items(name: str, nodes: Mapping[str, Node]) -> Iterator[bytes]:
    data, children = nodes[name]
    if data:
        yield data
    for child in children:
        yield from _items(child, nodes)
