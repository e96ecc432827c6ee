"""The tables of a configuration file, with their types and defaults."""

from datetime import datetime
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from sseproxy.core.profile import Count, Effort, Quirks

Seconds = Annotated[float, Meta(gt=0, le=1e6)]
Dollars = Annotated[float, Meta(ge=0, le=1e12)]
OnCut = Literal["error", "hold", "continue"]
Resumes = Annotated[int, Meta(ge=0, le=10)]

MIB = 1 << 20
DEFAULT_LEDGER = "sseproxy.db"


class Table(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    pass


class Price(Table, kw_only=True, frozen=True):
    """US dollars per million tokens. The cache prices default to `input`."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None
    cache_write: Dollars | None = None
    per_request: Dollars = 0  # dollars for each call


class Unpriced(Price, kw_only=True, frozen=True):
    """What budgets are charged where no price is known. `per_request` is for a call that has no tokens."""

    input: Dollars = 15
    output: Dollars = 75
    per_request: Dollars = 0.25


class Server(Table, kw_only=True, frozen=True):
    host: str = "127.0.0.1"
    no_auth: bool = False
    port: Annotated[int, Meta(ge=0, le=65535)] = 8787
    workers: Count = 1
    pin_workers: bool = True
    max_streams: Count = 512
    keepalive: Seconds = 15
    connect_timeout: Seconds = 10
    first_output_timeout: Seconds = 300
    idle_timeout: Seconds = 300
    send_timeout: Seconds = 60
    drain_timeout: Annotated[float, Meta(ge=0, le=1e6)] = 25
    max_request_bytes: Count = 64 * MIB
    max_pending_bytes: Count = 128 * MIB
    max_event_bytes: Count = 32 * MIB
    max_folded_bytes: Count = 128 * MIB
    on_cut: OnCut = "error"
    max_resumes: Resumes = 2
    stop_loops: bool = False
    local_replies: bool = False
    cors_origins: tuple[str, ...] = ()
    ca_file: str | None = None
    ledger: str | bool | None = None
    ledger_password_env: str | None = None
    retention_days: Count | None = None
    stored_responses: str | bool | None = None
    stored_responses_days: Count = 30
    stored_responses_bytes: Count = 1024 * MIB
    kept_answers_seconds: Seconds = 3600
    kept_answers_bytes: Count = 256 * MIB
    unread_timeout: Seconds = 120
    unpriced: Unpriced = Unpriced()
    alert_webhook_env: str | None = None
    otlp_endpoint: str | None = None
    otlp_headers_env: dict[str, str] = {}
    otlp_service_name: str = "sseproxy"
    log_format: Literal["text", "json"] = "text"
    env_file: str | None = None
    captures: str | None = None  # a folder
    max_capture_bytes: Count = 4 * MIB

    def as_program(self) -> Self:
        """Turns on the stores that are unset. A whole program keeps them by default, and an embedded gateway none."""
        ledger = True if self.ledger is None else self.ledger
        stored_responses = bool(ledger) if self.stored_responses is None else self.stored_responses
        return replace(self, ledger=ledger, stored_responses=stored_responses)


class Provider(Quirks, kw_only=True, frozen=True):
    format: str
    base_url: str
    preset: str | None = None
    api_key_env: str | tuple[str, ...] = ()
    key_header: str | None = None
    google_auth: bool = False
    aws_auth: bool = False
    azure_auth: bool = False
    region: str | None = None  # AWS
    aws_profile: str | None = None
    aws_service: str = "bedrock"  # the name in a SigV4 signature
    azure_scope: str = "https://cognitiveservices.azure.com/.default"
    claude_models: tuple[str, ...] = ("*claude*",)  # a cloud serves these in Anthropic's format
    connect_timeout: Seconds | None = None  # these three default to the [server] settings
    first_output_timeout: Seconds | None = None
    idle_timeout: Seconds | None = None
    force_stream: bool = False
    text_calls: bool = False  # a call that the model wrote as text becomes a call
    headers: dict[str, str] = {}
    headers_env: dict[str, str] = {}
    models: tuple[str, ...] = ()  # only for the model list
    pricing: str | None = None  # the vendor whose list prices apply, or "free"

    @property
    def key_names(self) -> tuple[str, ...]:
        return (self.api_key_env,) if isinstance(self.api_key_env, str) else self.api_key_env


class Model(Table, kw_only=True, frozen=True):
    targets: tuple[str, ...]
    weights: tuple[Annotated[float, Meta(ge=0, le=1e9)], ...] | None = None
    overflow: tuple[str, ...] = ()  # for a prompt that is too long for the targets
    on_cut: OnCut | None = None  # these three default to the [server] settings
    max_resumes: Resumes | None = None
    stop_loops: bool | None = None
    cache: Seconds | None = None  # how long a whole answer is replayed to the same request
    reasoning_effort: Effort | None = None  # these three are for requests that have none
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    max_output_tokens: Count | None = None


class Team(Table, kw_only=True, frozen=True):
    """Limits that all its keys and users share."""

    requests_per_minute: Count | None = None
    tokens_per_day: Count | None = None
    usd_per_day: Dollars | None = None
    usd_per_month: Dollars | None = None


class ClientKey(Table, kw_only=True, frozen=True):
    key_env: str
    models: tuple[str, ...] | None = None
    requests_per_minute: Count | None = None
    tokens_per_day: Count | None = None
    usd_per_day: Dollars | None = None
    usd_per_month: Dollars | None = None
    expires: datetime | None = None
    admin: bool = False
    team: str | None = None
