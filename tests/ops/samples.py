"""Records and configurations to feed the operator's side with, without a gateway."""

import os
import time
from contextlib import closing, suppress

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from sseproxy.accounting.limits import Payer
from sseproxy.accounting.recorder import Recorder
from sseproxy.config import Config
from sseproxy.core.errors import ApiError
from sseproxy.core.record import Attempt, Record, Tokens
from sseproxy.operations.tariffs import Estimate
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.server.folder import shared_folder
from sseproxy.storage.ledger.rows import row_of
from sseproxy.storage.ledger.store import open_ledger

TOKENS = Tokens(input=100, output=20)
USD = 0.1  # what TOKENS cost at the provider "paid"
HOSTILE = ["<script>document.title='ran'</script>", "=cmd()", '"}\n\x1b[2J\0', "'); DROP TABLE requests; --"]


def record(model="m", provider="paid", ending="clean", tokens=TOKENS, **fields):
    usual = {
        "id": os.urandom(8).hex(),
        "started_at": time.time(),
        "client_format": "openai",
        "upstream_format": "openai",
        "key": "team",
        "attempts": [Attempt(provider=provider, model=model, status=200, ending=ending, seconds=0.5)],
        "status": 200,
        "first_output_seconds": 0.2,
        "seconds": 0.5,
    }
    made = Record(model=model, ending=ending, tokens=tokens, **usual | fields)
    if made.attempts and not any(each.tokens for each in made.attempts):
        made.attempts = [*made.attempts[:-1], replace(made.attempts[-1], tokens=tokens)]
    return made


def row(*arguments, usd=USD, **fields):
    return row_of(record(*arguments, usd=usd, charged_usd=usd or 0, **fields))


def config(ledger, *, server=(), prices=(), **limits):
    local = {"format": "openai", "base_url": "http://127.0.0.1:9/v1"}
    listed = {vendor: local | {"pricing": vendor} for vendor in ("anthropic", "deepseek", "google", "openai")}
    setting = ledger if isinstance(ledger, bool) else str(ledger)
    return Config.from_dict(
        {
            "server": ({} if ledger is None else {"ledger": setting}) | dict(server),
            "providers": {"paid": local, "unpriced": local} | listed,
            "prices": {"paid/*": {"input": 500, "output": 2500}} | dict(prices),
            "keys": {"team": {"key_env": "TEAM_KEY", **limits}},
        }
    )


def operations(ledger, *, cooldowns=None, standalone=True, **settings):
    made = config(ledger, **settings)
    if standalone:
        return Recorder(made.as_program(), cooldowns or Cooldowns(), shared_folder)
    return Recorder(made, cooldowns or Cooldowns())


def stored(location, count=10_000):
    """The rows of a ledger, oldest first."""
    with closing(open_ledger(location, create=False)) as ledger:
        return ledger.recent(count)[::-1]


def indexed(location):
    with closing(open_ledger(location, create=False)) as ledger:
        return not ledger.entries(1, ledger.indexed_to())


def metric(text, name, **labels):
    """The sum of the samples that have this name and these labels."""
    samples = [each for family in text_string_to_metric_families(text.decode()) for each in family.samples]
    wanted = [each for each in samples if each.name == f"sseproxy_{name}"]
    return sum(each.value for each in wanted if labels.items() <= each.labels.items())


def admit(ops, request_id="request"):
    enter(ops, request_id, [Payer("key", "team", ops._config.keys["team"])])


def enter(ops, request_id, payers, most=TOKENS):
    ops.admit(payers)
    ops.reserve(request_id, payers, Estimate(most), [("paid", "m")])


def admitted(ops, tries, **fields):
    """Makes requests in turn, and returns how many got in."""
    count = 0
    for _ in range(tries):
        with suppress(ApiError):
            request = record(**fields)
            admit(ops, request.id)
            ops.record(request)
            count += 1
    return count
