"""What a request demands of its answer: its tools, its choice of tool and its output format.

Most answers need none of it, so it is parsed only when it is asked for, and then without the history.
"""

import json
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import Raw

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Fields, mentions
from sseproxy.core.model import JsonOutput, Message, Request, Result, Tool, qualified
from sseproxy.formats.interfaces import Format
from sseproxy.formats.registry import FORMATS
from sseproxy.formats.sequencer import MISSHAPEN

MAX_DETACHED_BYTES = 1 << 18
MAX_LAST_TURNS = 100  # that are searched for the model's last one

# Each of these lists the fields of all formats.
_DEMANDS = (
    *("tools", "tool_choice", "toolConfig", "tool_config"),
    *("response_format", "text", "output_config", "output_format", "generationConfig", "generation_config"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"),
)
_WRITES_STATE = ("conversation", "thread")
# With one of these, the model may have tools that the request does not show.
_OTHER_TOOLS = (
    *("cachedContent", "cached_content", "prompt", "previous_response_id", "mcp_servers", "container", "functions"),
    *_WRITES_STATE,
)
# What marks a turn of the history that declares tools or changes the output format, by family.
_CHANGING_MARKS = {
    "anthropic": (b'"tool_addition"',),
    "openai": (b'"tools"',),
    "responses": (b'"tools"', b'"configuration_update"'),
}

_NULL = Raw(b"null")
_split = msgspec.json.Decoder(list[Raw]).decode


class _Ending(NamedTuple):
    """How the history ends."""

    is_prefilled: bool = False
    follows_results: bool = False


class Demands:
    def __init__(self, fields: Fields, client: Format) -> None:
        """`fields` is empty if the request is not at hand."""
        spelled_in = client.wire.spelled_in(fields)
        self._format = FORMATS[spelled_in] if spelled_in else client
        self._fields = {name: fields[name] for name in _DEMANDS if name in fields}
        self._history = fields.get(self._format.wire.history_field)
        self._given = {name for name, value in fields.items() if value != _NULL}
        self.is_respelled = bool(spelled_in)
        self.is_constrained = is_constrained(self._format, fields)

    @property
    def writes_state(self) -> bool:
        """The provider adds the answer to a conversation."""
        return not self._given.isdisjoint(_WRITES_STATE)

    @property
    def names_tools(self) -> bool:
        return "tools" in self._given or "functions" in self._given or bool(self._changing_turns)

    @property
    def is_plain(self) -> bool:
        """Any text will do for an answer."""
        return not (self.is_constrained or self.names_tools)

    def detach(self, may_be_empty: bool) -> bool:
        """Copies the demands out of the request, so that its body can be freed. Says whether they were small enough.

        The last turns matter only to an answer that is constrained or `may_be_empty`, so no other has them parsed.
        """
        if sum(map(len, (*self._fields.values(), *self._changing_turns))) > MAX_DETACHED_BYTES:
            return False
        self._fields = {name: value.copy() for name, value in self._fields.items()}
        self._ending = self._ending if may_be_empty or self.is_constrained else _Ending()
        self._history = None
        return True

    @cached_property
    def request(self) -> Request | None:
        """None if the request is not at hand, or holds what only its provider understands."""
        is_at_hand = self._format.wire.history_field in self._given
        return self._parsed(self._fields, self._changing_turns) if is_at_hand else None

    @property
    def json_output(self) -> JsonOutput | None:
        return self.request.json_output if self.is_constrained and self.request else None

    def may_call(self, name: str) -> bool:
        """Where no tool is declared, a call must be of one that the provider holds."""
        request = self.request
        if not (request and request.tools) or self.tools_named(name) or not self._given.isdisjoint(_OTHER_TOOLS):
            return True
        # Only a web search is known to bring no tools of other names.
        return any(hosted.name == name or not hosted.search for hosted in request.hosted)

    def tools_named(self, name: str, namespace: str | None = None) -> list[Tool]:
        tools = self.request.tools if self.request else []
        named = [tool for tool in tools if name in (tool.name, qualified(tool.namespace, tool.name))]
        return [tool for tool in named if tool.namespace == namespace] or named

    @property
    def is_prefilled(self) -> bool:
        """The client has begun the answer itself."""
        return self._ending.is_prefilled

    @property
    def follows_results(self) -> bool:
        """Tool results have come since the model's last turn."""
        return self._ending.follows_results

    @cached_property
    def _ending(self) -> _Ending:
        turns: list[Message] = []  # from the last one back to the model's own
        for turn in reversed(self._turns()[-MAX_LAST_TURNS:]):
            if not (request := self._parsed({}, [turn])):
                return _Ending(follows_results=True)  # it may be a built-in tool's result
            turns += reversed(request.messages)
            if any(each.role == "assistant" for each in turns):
                break
        return _Ending(
            is_prefilled=bool(turns) and turns[0].role == "assistant",
            follows_results=any(isinstance(part, Result) for turn in turns for part in turn.parts),
        )

    @cached_property
    def _changing_turns(self) -> list[Raw]:
        """Those that declare tools or change the output format."""
        marks = _CHANGING_MARKS.get(self._format.wire.family, ())
        if not (marks and self._history and mentions(self._history, *marks)):
            return []
        return [turn.copy() for turn in self._turns() if mentions(turn, *marks)]

    def _turns(self) -> list[Raw]:
        with suppress(ValueError, RecursionError):
            return _split(self._history or b"[]")
        return []

    def _parsed(self, fields: Fields, turns: list[Raw]) -> Request | None:
        with suppress(ApiError, *MISSHAPEN):
            return self._format.parse(fields | {self._format.wire.history_field: Raw(b"[%b]" % b",".join(turns))})
        return None


def is_constrained(client: Format, fields: Fields) -> bool:
    """Whether a request asks for JSON or forces a tool."""
    try:
        return not client.splicer or client.splicer.is_constrained(fields)
    except (ApiError, *MISSHAPEN):  # the provider will say what is wrong with it
        return True


def is_json(text: str) -> bool:
    """Python's own additions, such as NaN, are no JSON. What is nested too deeply to read may be."""
    try:
        json.loads(text, parse_constant=int, parse_int=len)
    except ValueError:
        return False
    except RecursionError:
        pass
    return True
