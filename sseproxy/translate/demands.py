"""What a request demands of its answer: its tools, its choice of tool and its output format.

Most answers need none of it, so it is parsed only when it is asked for, and then without the history.
"""

import json
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec import Raw

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Fields
from sseproxy.core.model import Message, Request, Result, Tool, qualified
from sseproxy.formats.interfaces import ClientRequest, Format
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
_OTHER_TOOLS = ("cachedContent", "cached_content", "prompt", "mcp_servers", "container", "functions", *_WRITES_STATE)
# What marks a turn of the history that declares tools or changes the output format, by family.
_CHANGING_MARKS = {"anthropic": (b'"tool_addition"',), "responses": (b'"tools"', b'"configuration_update"')}

_split = msgspec.json.Decoder(list[Raw]).decode


class Demands:
    def __init__(self, asked: ClientRequest, client: Format) -> None:
        fields, spelled_in = asked.fields, client.wire.spelled_in(asked.fields)
        given = {name for name in (*_OTHER_TOOLS, "tools") if name in fields and fields[name] != Raw(b"null")}
        self._format = FORMATS[spelled_in] if spelled_in else client
        self._fields = {name: fields[name] for name in _DEMANDS if name in fields}
        self._history = fields.get(self._format.wire.history_field)
        self._is_known = bool(fields)
        self.is_respelled = bool(spelled_in)
        self.writes_state = not given.isdisjoint(_WRITES_STATE)  # the provider adds the answer to a conversation
        self.is_constrained = is_constrained(self._format, fields)
        self._has_other_tools = not given.isdisjoint(_OTHER_TOOLS)
        self._names_tools = bool(given)

    @property
    def is_plain(self) -> bool:
        """Any text will do for an answer."""
        return not (self._names_tools or self.is_constrained or self._changing_turns)

    def detach(self) -> bool:
        """Copies the demands out of the request, so that its body can be freed. Says whether they were small enough."""
        if sum(map(len, (*self._fields.values(), *self._changing_turns))) > MAX_DETACHED_BYTES:
            return False
        self._fields = {name: value.copy() for name, value in self._fields.items()}
        self._last_turns = self._last_turns if self.is_constrained and self.is_prefilled else []
        self._history = None
        return True

    @cached_property
    def request(self) -> Request | None:
        """None if the request is not at hand, or holds what only its provider understands."""
        return self._parsed(self._fields, self._changing_turns) if self._is_known else None

    @property
    def knows_all_tools(self) -> bool:
        """Where no tool is declared, a call must be of one that the provider holds."""
        request = self.request
        if not (request and request.tools) or self._has_other_tools:
            return False
        return all(hosted.search for hosted in request.hosted)

    def tools_named(self, name: str, namespace: str | None = None) -> list[Tool]:
        tools = self.request.tools if self.request else []
        named = [tool for tool in tools if name in (tool.name, qualified(tool.namespace, tool.name))]
        return [tool for tool in named if tool.namespace == namespace] or named

    @property
    def is_prefilled(self) -> bool:
        """The client has begun the answer itself."""
        return bool(self._last_turns) and self._last_turns[0].role == "assistant"

    @property
    def follows_results(self) -> bool:
        """Tool results have come since the model's last turn."""
        return any(isinstance(part, Result) for turn in self._last_turns for part in turn.parts)

    @cached_property
    def _last_turns(self) -> list[Message]:
        """From the last one back to the model's own."""
        turns: list[Message] = []
        for turn in reversed(self._turns()[-MAX_LAST_TURNS:]):
            request = self._parsed({}, [turn])
            turns += reversed(request.messages) if request else [Message("user", [Result(id=None, parts=[])])]
            if any(each.role == "assistant" for each in turns):
                break
        return turns

    @cached_property
    def _changing_turns(self) -> list[Raw]:
        """Those that declare tools or change the output format."""
        marks = _CHANGING_MARKS.get(self._format.wire.family, ())

        def is_marked(text: Raw) -> bool:
            return any(map(bytes(text).__contains__, marks))

        if not (marks and self._history and is_marked(self._history)):
            return []
        return [turn.copy() for turn in self._turns() if is_marked(turn)]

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
