"""Targets for what reads a client's request before any format does."""

import json
from unittest.mock import patch

from sseproxy.core import jsontext as jsonsize
from sseproxy.core.errors import CallerError
from sseproxy.core.jsontext import dumps, loads, raw_object, split_object
from sseproxy.server.refusals import Refusals
from tests.fuzz.choices import Choices

_LETTERS = ('"', "\\", "[", "{", "]", "}", ",", ":", "a", "é", "\n")
_JSON = (b'{"a":', b"}", b"[", b"]", b",", b'"', b"\\ud83d", b"1", b"9" * 200, b"e999", b"-", b".", b"NaN", b"Infinity")
_HEAD = (b"GET ", b"HEAD ", b"/healthz", b"/v1/messages", b"/v1beta/models/m:", b"?", b" ", b"\r\n", b"\n", b":")


def json_size(data):
    """Wherever its steps end, the count without parsing is that of the parsed value."""
    choose = Choices(data)
    value, containers, values = _value(choose, depth=4)
    text = json.dumps(value, ensure_ascii=choose.below(2) == 0).encode() + b" " * 2 * containers
    step = choose.below(9) + 1

    def passes(most_containers, most_values):
        with patch.multiple(jsonsize, MAX_CONTAINERS=most_containers, MAX_VALUES=most_values, _STEP=step):
            try:
                jsonsize.check_size(text)
            except CallerError:
                return False
        return True

    assert passes(containers, values) and not passes(containers - 1, values) and not passes(containers, values - 1)


def _value(choose, depth):
    """A value, its containers and its values. An empty container counts as holding one."""
    text = "".join(choose.pick(_LETTERS) for _ in range(choose.below(6)))
    if not depth or (kind := choose.below(4)) < 2:
        return choose.pick((text, text, 1.5, None)), 0, 1
    items = [_value(choose, depth - 1) for _ in range(choose.below(4))]
    containers, values = 1 + sum(each[1] for each in items), 1 + max(sum(each[2] for each in items), 1)
    if kind == 2:
        return [each[0] for each in items], containers, values
    return {f"{n}{text}": each[0] for n, each in enumerate(items)}, containers, values + len(items)


def request_numbers(data):
    """A request's JSON is refused, or keeps its meaning. No number turns into null."""
    text = b'{"a":' + Choices(data).text(_JSON, most=8) + b"}"
    try:
        parsed = {name: loads(raw) for name, raw in split_object(text).items()}
    except (CallerError, ValueError):
        return
    assert json.loads(dumps(parsed)) == json.loads(text.decode(errors="replace"))
    assert json.loads(dumps(raw_object(text.decode(errors="replace")))) == parsed


def refusal(data):
    """Any head gets a whole response."""
    asked = Choices(data).text(_HEAD, most=12) + b"\r\n\r\n"
    head, _, body = Refusals("Full.").response_to(asked).partition(b"\r\n\r\n")
    assert head.startswith((b"HTTP/1.1 200 ", b"HTTP/1.1 503 "))
    if asked.startswith((b"HEAD ", b"HEAD\r\n")):
        assert not body
    else:
        assert json.loads(body) and b"content-length: %d\r\n" % len(body) in head


TARGETS = {each.__name__: each for each in (json_size, request_numbers, refusal)}
