"""What is known about a request once it is over. The log, ledger, metrics and `on_complete` all read this."""

from typing import Literal

from msgspec import Struct


class Billing(Struct, kw_only=True, omit_defaults=True):
    """What a provider reported that bears on the price. `terms` and `units` use the names of genai-prices."""

    usd: float | None = None  # the cost as the provider itself states it
    model: str | None = None  # the one that answered, which may not be the one that was asked for
    terms: dict[str, str] = {}  # service_tier, speed
    units: dict[str, float] = {}  # such as cache_write_1h_tokens or web_searches; they go over the counts in `Tokens`
    side_calls: list["Billing"] = []  # other models that the provider consulted, with all their tokens in `units`


Ending = Literal["clean", "repaired", "failed", "abandoned"]
Flaw = Literal["empty", "no_call", "bad_call", "call_as_text", "bad_json", "loop"]


class Tokens(Struct, kw_only=True):
    """Token counts as the provider reported them, converted to one convention."""

    input: int = 0  # includes `cached` and `cache_write`
    output: int = 0  # includes `reasoning`
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0


class Attempt(Struct, kw_only=True):
    """One call to a provider."""

    provider: str
    model: str
    key: str | None = None  # the name of the key's variable, never its value
    status: int | None = None  # the HTTP status, or the one that the failure stands for
    sent_status: int | None = None  # the provider's own, or 0 if it sent none. None in a row of an earlier release
    ending: Ending = "abandoned"
    error: str | None = None
    flaw: Flaw | None = None  # why its complete answer was of no use
    seconds: float = 0
    after_seconds: float = 0  # from the request's start to this call's
    first_output_seconds: float | None = None  # from the call's start; None if the provider gave none
    silent_seconds: float = 0  # if it was abandoned: for how long its provider had been silent then
    request_id: str | None = None  # the provider's
    resumed: bool = False  # it broke off after output, and a further attempt took over
    tokens: Tokens | None = None
    estimate: Tokens | None = None  # what a budget is charged if the provider may bill more than it reported
    units: dict[str, float] = {}  # the gateway's own measures for other prices: calls, seconds, characters
    billing: Billing | None = None
    usd: float | None = None  # None if unknown

    @property
    def target(self) -> str:
        return f"{self.provider}/{self.model}"


class Record(Struct, kw_only=True):
    """One request, however it ended. It holds no prompt, answer or secret."""

    id: str
    started_at: float  # Unix time
    client_format: str
    upstream_format: str | None = None
    operation: str = "generate"  # a name in operations/registry.py
    stream: bool = False
    key: str | None = None  # the owner: a key's name, or "user:NAME"
    team: str | None = None  # the owner's
    model: str | None = None  # as the client asked for it
    target: str | None = None  # "provider/model" of the last attempt
    first_choice: str | None = None  # the provider that would have been tried first if nothing were cooling
    local: bool = False  # answered by the gateway itself
    answer_of: str | None = None  # the id of the request whose kept answer this one read, replayed or took over
    attempts: list[Attempt] = []
    status: int = 499  # as sent to the client; 499 if it left before any was
    ending: Ending = "abandoned"
    error: str | None = None
    flaw: Flaw | None = None  # of the answer that the request ended on
    repairs: list[str] = []
    dropped: list[str] = []  # hints that the other side's format could not carry
    tokens: Tokens | None = None  # of all attempts; None if no provider reported any
    tokens_partial: bool = False  # the answer broke off, so the provider may bill more
    usd: float | None = None  # of all attempts; None if unknown
    charged_usd: float = 0  # what budgets were charged: `usd`, and an estimate for what is unknown
    tags: dict[str, str] = {}
    user: str | None = None  # the end user's id, from the body
    caller_request_id: str | None = None  # from `x-request-id`
    first_output_seconds: float | None = None
    seconds: float = 0
