"""The neutral model: what a request and a reply hold, whichever format spelled them."""

from collections.abc import Iterator
from itertools import filterfalse
from typing import Literal

from msgspec import Struct

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json

# Reasoning tokens
EFFORT_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 24576, "xhigh": 32768, "max": 49152}
JSON_ONLY = "Answer with one valid JSON object and nothing else."
_SEARCH_LIMITS = ("allowed_domains", "blocked_domains", "offline")  # a search without them would use other sources


class Part(Struct, kw_only=True, gc=False):
    """One block of a message. A history has thousands and no cycles, so the collector need not follow them."""

    text: str = ""
    extra: Json | None = None  # what only the provider's format knows; it returns to that format alone
    cache: Json | None = None  # the client's `cache_control`


class WebSource(Struct, frozen=True):
    """A web page that a provider's own search found."""

    url: str
    title: str = ""


class Citation(Struct, frozen=True):
    source: WebSource
    start: int  # the range of characters that the source supports
    end: int


class Search(Part, kw_only=True):
    """A web search that the provider ran itself. Only replies hold one."""

    query: str = ""
    sources: tuple[WebSource, ...] = ()


class Text(Part, kw_only=True):
    phase: str | None = None  # "commentary" or "final_answer", as Responses labels an assistant's message
    citations: tuple[Citation, ...] = ()


class Instruction(Text, kw_only=True):
    """A system message in mid-conversation. Moving it to the front would spoil caches and signatures."""


class Refusal(Part, kw_only=True):
    pass


class Native(Part, kw_only=True):
    """A block that only its own format knows, whole in `extra`."""

    kind: str


class Thinking(Part, kw_only=True):
    signature: str | None = None
    id: str | None = None
    redacted: bool = False
    issuer: str | None = None  # who can verify the signature; None if it did not come through translation


class Call(Part, kw_only=True):
    """A tool call. Its `text` is the arguments as the model wrote them."""

    id: str = ""
    name: str = ""
    namespace: str | None = None
    custom: bool = False  # the tool takes free text, not JSON
    input: Json | None = None  # the arguments, if they are known to be a JSON object


class Media(Part, kw_only=True):
    mime: str
    data: str | None = None  # standard base64
    url: str | None = None
    name: str | None = None
    detail: str | None = None  # how closely to look at an image
    field: str = ""  # where the client put it

    @property
    def is_image(self) -> bool:
        return self.mime.startswith("image/")

    @property
    def is_pdf(self) -> bool:
        return self.mime == "application/pdf"

    @property
    def link(self) -> str:
        return self.url or f"data:{self.mime};base64,{self.data}"


class Result(Part, kw_only=True):
    id: str | None
    parts: list[Part]
    name: str = ""
    is_error: bool = False

    def flagged(self, text: str) -> str:
        """Marks a failed tool's text as an error, for formats that have no field for that."""
        return f"Error: {text}" if self.is_error and "error" not in text[:40].lower() else text


class Message(Struct, gc=False):
    role: Literal["user", "assistant"]
    parts: list[Part]

    def is_plain(self) -> bool:
        """Whether the message is one text. Most turns of a long history are, and they take a fast path."""
        return len(self.parts) == 1 and type(self.parts[0]) is Text


class Tool(Struct, kw_only=True):
    name: str
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None
    namespace: str | None = None
    custom: bool = False
    cache: Json | None = None


class WebSearch(Struct, kw_only=True):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    location: Json | None = None  # OpenAI and Anthropic spell it alike
    max_uses: int | None = None
    offline: bool = False  # it may not reach the live web
    forced: bool = False


class Hosted(Struct, kw_only=True):
    """A tool that the client's vendor would run itself."""

    field: str
    kind: str
    name: str = ""
    search: WebSearch | None = None
    forced: bool = False


class JsonOutput(Struct, kw_only=True):
    schema: Json | None = None  # None asks for any JSON object
    name: str = "output"
    description: str | None = None
    strict: bool | None = None  # None: the client's format always enforces the schema

    def described_schema(self) -> Json | None:
        """For a target that has no field for the description."""
        if not (self.schema and self.description):
            return self.schema
        own = self.schema.get("description")
        return self.schema | {"description": f"{self.description}\n\n{own}" if own else self.description}


class Request(Struct, kw_only=True):
    system: list[str] = []
    system_cache: dict[str, Json] = {}  # `cache_control`, by the system text that has it
    messages: list[Message] = []
    tools: list[Tool] = []
    # The tools that the history has added (True) or withdrawn (False). An empty name stands for a whole namespace.
    offered: dict[str, bool] = {}
    hosted: list[Hosted] = []
    web_search: WebSearch | None = None  # the hosted tool that the answer depends on, until a format takes it
    tool_choice: Literal["auto", "none", "required"] | None = None
    tool_choice_field: str = "tool_choice"  # the client's name for it
    allowed_tools: list[str] = []  # with "required", one name forces that tool
    parallel_calls: bool | None = None
    max_tokens: int | None = None
    sampling: dict[str, float] = {}  # temperature, top_p, top_k, seed, presence_penalty, frequency_penalty
    stop: list[str] = []  # what no format takes is applied in the gateway
    provider_stops: bool = True  # the model has stop sequences
    stop_field: str = "stop"  # the client's name for it
    effort: str | None = None
    budget: int | None = None  # reasoning tokens; -1 leaves the amount to the model
    json_output: JsonOutput | None = None
    cache_key: str | None = None  # groups requests that share a prompt cache
    dropped: list[str] = []

    @property
    def forced_tool(self) -> str | None:
        return self.allowed_tools[0] if self.tool_choice == "required" and len(self.allowed_tools) == 1 else None

    def all_parts(self) -> Iterator[Part]:
        for message in self.messages:
            for part in message.parts:
                yield from part.parts if isinstance(part, Result) else (part,)

    def as_effort(self) -> str | None:
        if self.effort or not self.budget or self.budget < 0:
            return self.effort
        return next((name for name in ("low", "medium") if self.budget < 2 * EFFORT_BUDGETS[name]), "high")

    def as_budget(self) -> int | None:
        if self.effort and (self.budget is None or self.budget < 0):
            return 0 if self.effort == "none" else EFFORT_BUDGETS.get(self.effort, EFFORT_BUDGETS["high"])
        return self.budget

    def take_sampling(self, *names: str) -> Json:
        """Returns the sampling settings that a target has. The others are noted as dropped."""
        self.dropped += [name for name in self.sampling if name not in names]
        return {name: value for name, value in self.sampling.items() if name in names}

    def take_stops(self, most: int) -> list[str] | None:
        """The stop sequences, if the provider can apply them all."""
        if not self.provider_stops or len(self.stop) > most:
            return None
        taken, self.stop = self.stop, []
        return taken or None

    def take_search(self, *options: str) -> WebSearch | None:
        """Returns the web search for a target with these options. Any other limit on its sources is refused."""
        search, self.web_search = self.web_search, None
        for name in (*_SEARCH_LIMITS, "location", "max_uses"):
            if name in options or not getattr(search, name, None):
                continue
            if name in _SEARCH_LIMITS:
                raise bad_request(self.hosted[0].field, f"has a limit ({name}) that the provider's search cannot keep.")
            self.dropped.append(f"web search: {name}")
        return search

    def carry(self, name: str) -> bool:
        """Takes back a parser's note that something is dropped. Says whether the request has that thing."""
        found = name in self.dropped
        if found:
            self.dropped = [each for each in self.dropped if each != name]
        return found

    def drop_unsigned_thoughts(self) -> None:
        """Removes reasoning without a signature, for a target that refuses what it cannot verify."""
        for message in filterfalse(Message.is_plain, self.messages):
            kept = [part for part in message.parts if not isinstance(part, Thinking) or part.signature]
            if len(kept) < len(message.parts):
                message.parts = kept
                self.dropped.append("unsigned reasoning")

    def drop_strict(self) -> None:
        for tool in self.tools:
            if tool.strict:
                tool.strict = None
                self.dropped.append("tools.strict")

    def drop_detail(self) -> None:
        if any(isinstance(part, Media) and part.detail for part in self.all_parts()):
            self.dropped.append("image detail")


def text_of(parts: list[Part], separator: str = "\n\n") -> str:
    return separator.join([part.text for part in parts if isinstance(part, (Text, Refusal))])


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
