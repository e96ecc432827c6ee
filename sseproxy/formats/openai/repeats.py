"""Some Chat servers send a call's arguments so far in every delta, all of them again at the end, or `{}` first."""

from sseproxy.core.jsontext import as_object
from sseproxy.formats.arguments import ObjectWatch


class ArgumentPieces:
    """A piece that looks like a repeat may be none, as in `{"a":` `{"a":1}}`. So from there on, all waits."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._joined = ObjectWatch(self._pieces)
        self._sent = self._sent_length = 0  # pieces, characters
        self.repeated = False

    def add(self, piece: str) -> str:
        """What of it can go out now."""
        if not piece:
            return ""
        waits = self._sent < len(self._pieces) or (self._begins_again(piece) if self._sent else piece == "{}")
        self._pieces.append(piece)
        if waits:
            return ""
        self._sent, self._sent_length = self._sent + 1, self._sent_length + len(piece)
        return piece

    def is_whole(self) -> bool:
        waiting = self._sent < len(self._pieces)
        return self._joined.value() is not None or (waiting and self._is_all(self._pieces[-1]))

    def rest(self) -> str:
        """What has waited, without the repeats if that alone makes a JSON object."""
        waiting = self._pieces[self._sent :]
        rest = "".join(waiting)
        if waiting and self._joined.value() is None:
            readings = [waiting[-1]] if self._sent else [waiting[-1], rest.removeprefix("{}")]
            if whole := next(filter(self._is_all, readings), None):
                self.repeated, rest = True, whole[self._sent_length :]
        self._sent, self._sent_length = len(self._pieces), self._sent_length + sum(map(len, waiting))
        return rest

    def _begins_again(self, piece: str) -> bool:
        return len(piece) >= self._sent_length and piece.startswith("".join(self._pieces[: self._sent]))

    def _is_all(self, text: str) -> bool:
        return self._begins_again(text) and as_object(text) is not None
