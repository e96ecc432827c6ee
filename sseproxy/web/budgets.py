"""Sets aside from a key's budget what a request may cost, before any provider is called."""

from sseproxy.accounting.recorder import Recorder
from sseproxy.config.schema import ClientKey
from sseproxy.engine.exchange import Exchange
from sseproxy.operations.registry import OPERATIONS
from sseproxy.routing.router import Target


def reserve(accounting: Recorder, key: str, limits: ClientKey, exchange: Exchange, target: Target) -> None:
    if most := OPERATIONS[exchange.asked.operation].most_tokens(exchange.asked, exchange.client):
        accounting.reserve(exchange.id, key, limits, target.name, target.model, most)
