"""Tells when the pieces of a tool call's arguments have become a JSON object, reading each piece once."""

import re

from sseproxy.core.jsontext import Json, as_object

_MARKS = re.compile(r'\\.?|["{}]', re.DOTALL)


class ObjectWatch:
    def __init__(self, pieces: list[str]) -> None:
        self._pieces = pieces  # its owner adds to it
        self._read = self._depth = 0
        self._in_string = self._escaping = self._closed = False
        self._value: Json | None = None

    def value(self) -> Json | None:
        while self._read < len(self._pieces):
            piece = self._pieces[self._read]
            self._read += 1
            if self._closed:
                self._value = None if piece.strip() else self._value
            elif self._closes(piece):
                self._closed, self._value = True, as_object("".join(self._pieces[: self._read]))
        return self._value

    def _closes(self, piece: str) -> bool:
        marks = _MARKS.finditer(piece, 1 if self._escaping else 0)
        self._escaping = self._escaping and not piece
        for found in marks:
            mark = found[0]
            if mark == '"':
                self._in_string = not self._in_string
            elif mark == "\\":  # the piece's last character
                self._escaping = True
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                if self._depth <= 0:
                    return True
        return False
