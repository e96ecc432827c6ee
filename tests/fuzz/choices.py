"""Turns the fuzzer's bytes into inputs that are nearly right. Random bytes would never get past a JSON parser."""

import ast
import copy
import json
from functools import cache

from tests.support import answers
from tests.support.environment import ROOT
from tests.support.questions import family

SAMPLES = (answers.TEXT, answers.CALLS, answers.THOUGHT, answers.TOO_LONG, answers.Answer(stop="filtered"))
ODD_VALUES = (None, True, False, 0, 1, 2, -1, 1.5, 10**30, float("inf"), float("nan"), "", "x", "\ud83d", "{", "[DONE]")


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, limit):
        value = next(self._bytes, 0)
        return (value if limit <= 256 else value << 8 | next(self._bytes, 0)) % limit

    def pick(self, options):
        return options[self.below(len(options))]

    def some_bytes(self):
        return bytes(self.below(256) for _ in range(self.below(8)))

    def text(self, words, most=60):
        return b"".join(self.pick((*words, None)) or self.some_bytes() for _ in range(self.below(most)))

    def reads(self, data):
        """`data` as the network might split it."""
        cuts = sorted(self.below(len(data) + 1) for _ in range(self.below(12)))
        return [piece for start, end in zip([0, *cuts], [*cuts, None], strict=True) if (piece := data[start:end])]


def provider_body(choose, format):
    """A sample answer with some values, frames and bytes changed."""
    answer, shape = choose.pick(SAMPLES), choose.pick(("events", "events", "events", "body", "array"))
    frames = [answers.body(format, answer)] if shape == "body" else answers.stream(format, answer).whole
    errors = [answers.error_frame(format), answers.error_body(format)]
    values = [_value_in(frame) for frame in frames]
    for _ in range(choose.below(10)):
        at, change = choose.below(len(values)), choose.below(12)
        if change == 0 and len(values) > 1:
            del values[at]
        elif change == 1:
            values.insert(at, _value_in(choose.pick(answers.stream(format, choose.pick(SAMPLES)).whole + errors)))
        else:
            _change(choose, values[at], _words(family(format)))
    if shape == "events":
        body = b"".join(map(_event, values))
    else:
        body = json.dumps(values if shape == "array" else values[0]).encode()
    if choose.below(8) == 7:
        at = choose.below(len(body))
        body = body[:at] + choose.some_bytes() + choose.pick((b"", body[at:]))
    return body


def _value_in(frame):
    return None if frame == answers.DONE else json.loads(frame[frame.index(b"{") :])


def _event(value):
    return answers.DONE if value is None else b"data: %b\n\n" % json.dumps(value).encode()


def _change(choose, value, words):
    if not (containers := list(_containers(value))):
        return
    container = choose.pick(containers)
    keys = list(container) if isinstance(container, dict) else range(len(container))
    change = choose.below(5)
    if keys and change == 0:
        del container[choose.pick(keys)]
    elif keys and change == 1:
        container[choose.pick(keys)] = copy.deepcopy(choose.pick(containers))
    elif keys and change == 2:
        container[choose.pick(keys)] = _new_value(choose, words)
    elif isinstance(container, dict):
        container[choose.pick(words)] = _new_value(choose, words)
    else:
        container.append(_new_value(choose, words))


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from _containers(each)


def _new_value(choose, words, depth=3):
    kind = choose.below(4 if depth else 2)
    if kind < 2:
        return choose.pick(words if kind else ODD_VALUES)
    items = [_new_value(choose, words, depth - 1) for _ in range(choose.below(3))]
    return items if kind == 2 else {choose.pick(words): item for item in items}


@cache
def _words(family):
    """The names and values that the format's reading code looks for."""
    files = [ROOT / "sseproxy/formats" / name for name in (f"{family}/wire.py", f"{family}/decode.py", "failures.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    found = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return sorted(word for word in found if word.replace(".", "_").isidentifier())
