"""Editors that mend a reply where its meaning is certain. None of them ever closes a bracket."""

import re

from msgspec.structs import replace

from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event, Finish
from sseproxy.core.jsontext import Json, as_text
from sseproxy.core.model import Call, Part, Text, Tool, qualified
from sseproxy.formats.markups import OPENING, OPENINGS, ending_markup, typed
from sseproxy.translate.demands import Demands, is_json

FENCE = "```"
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_BEGINNINGS = {opening[:length] for opening in OPENINGS for length in range(1, len(opening))}
_LONGEST_OPENING = max(map(len, OPENINGS))


class Unfenced(Editor):
    """Takes JSON output out of a code fence. Only a text that begins with a fence is held until its end."""

    def __init__(self) -> None:
        self._held: list[str] | None = None
        self._opening = ""  # the text's first characters, without white space

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart):
            self._held = [] if isinstance(event.part, Text) else None
            self._opening = ""
        elif self._held is not None and isinstance(event, Delta):
            self._held.append(event.text)
            self._opening = (self._opening + event.text).lstrip()[: len(FENCE)]
            if FENCE.startswith(self._opening):
                return []
            text, self._held = "".join(self._held), None
            return [Delta(text)]
        elif self._held and isinstance(event, BlockEnd):
            text = "".join(self._held)
            if not ((fenced := _FENCED.fullmatch(text.strip())) and is_json(fenced[1])):
                return [Delta(text), event]
            self.repair, text = "json_unfenced", fenced[1].strip()
            return [Delta(text), BlockEnd(replace(event.part, text=text))]
        return [event]


class MendedCalls(Editor):
    """Mends a tool's name in another case or with a control token after it, and a free text under another key."""

    def __init__(self, demands: Demands) -> None:
        self._demands = demands
        self._tool: Tool | None = None  # of the open call, if it has misnamed it
        self._is_free_text = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, Delta):
            return [] if self._is_free_text else [event]
        if not (isinstance(event, BlockStart | BlockEnd) and isinstance(call := event.part, Call)):
            return [event]
        if isinstance(event, BlockStart):
            self._tool = self._meant(call.name)
        if tool := self._tool:
            self.repair = "call_mended"
            call = replace(call, name=tool.name, namespace=tool.namespace, custom=tool.custom)
        self._is_free_text = call.custom and isinstance(event, BlockStart)
        if isinstance(event, BlockStart) or not call.custom:
            return [type(event)(call)]
        if (text := _only_string(call.input)) not in (None, call.text):
            self.repair, call = "call_mended", replace(call, text=text)
        return [Delta(call.text), BlockEnd(call)]

    def _meant(self, name: str) -> Tool | None:
        request = self._demands.request
        if not request or self._demands.tools_named(name):
            return None
        bare = name.partition("<|")[0].strip()
        alike = self._demands.tools_named(bare) or [
            tool for tool in request.tools if qualified(tool.namespace, tool.name).lower() == bare.lower()
        ]
        return alike[0] if len(alike) == 1 else None


class TextCalls(Editor):
    """Turns the markup that an answer ends on into calls. Text is held from the first thing that may open one."""

    def __init__(self, demands: Demands, id_prefix: str) -> None:
        self._demands, self._id_prefix = demands, id_prefix
        self._text: Part | None = None  # the block that is open, or that has ended and may prove to be the last
        self._sent: list[str] = []
        self._held: list[str] = []
        self._may_be_markup = self._has_call = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart):
            events = self._end_text("".join(self._held))
            self._has_call |= isinstance(event.part, Call)
            self._text = event.part if isinstance(event.part, Text) and not self._has_call else None
            return events if self._text else [*events, event]
        if self._text and isinstance(event, Delta):
            return self._read(self._text, event.text)
        if self._text and isinstance(event, BlockEnd):
            self._text = event.part
            return [] if self._may_be_markup else self._end_text("".join(self._held))
        return [event]

    def flush(self) -> list[Event]:
        sent, held = "".join(self._sent), "".join(self._held)
        markup = ending_markup(sent + held) if self._may_be_markup and not self.is_cut_short else None
        calls = [self._call(*each, number) for number, each in enumerate(markup.calls)] if markup else []
        if not (markup and all(calls)):
            return self._end_text(held)
        self.repair = "text_became_call"
        before = held[: markup.start - len(sent)]
        events = self._end_text(before if sent or before.strip() else "")
        for call in filter(None, calls):
            events += [BlockStart(call), Delta(call.text), BlockEnd(call)]
        return events

    def finish(self, finish: Finish) -> Finish:
        return replace(finish, reason="tools", extra=None) if self.repair else finish

    def _read(self, block: Part, piece: str) -> list[Event]:
        if self._may_be_markup or not (self._sent or piece.strip()):
            self._held.append(piece)
            return []
        text = "".join(self._held) + piece
        if opening := OPENING.search(text):
            self._may_be_markup, end = True, opening.start()
        else:
            starts = range(max(len(text) - _LONGEST_OPENING, 0), len(text))
            end = next((start for start in starts if text[start:] in _BEGINNINGS), len(text))
        if not (self._sent or text[:end].strip()):
            end = 0  # white space before a call is no text
        self._held = [text[end:]]
        return self._send(block, text[:end])

    def _send(self, block: Part, text: str) -> list[Event]:
        if not text:
            return []
        self._sent.append(text)
        return [Delta(text)] if len(self._sent) > 1 else [BlockStart(replace(block, text="")), Delta(text)]

    def _end_text(self, rest: str) -> list[Event]:
        if not (block := self._text):
            return []
        events = self._send(block, rest)
        if self._sent:
            events.append(BlockEnd(replace(block, text="".join(self._sent))))
        self._text, self._sent, self._held, self._may_be_markup = None, [], [], False
        return events

    def _call(self, name: str, arguments: Json | None, number: int) -> Call | None:
        request, tools = self._demands.request, self._demands.tools_named(name)
        if not request or request.tool_choice == "none" or len(tools) != 1 or arguments is None:
            return None
        [tool] = tools
        arguments = typed(arguments, tool.schema)
        if (text := _only_string(arguments) if tool.custom else as_text(arguments)) is None:
            return None
        call = Call(id=f"{self._id_prefix}{number + 1}", name=tool.name, namespace=tool.namespace, custom=tool.custom)
        return replace(call, text=text, input=arguments)


def _only_string(arguments: Json | None) -> str | None:
    values = list((arguments or {}).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else None
