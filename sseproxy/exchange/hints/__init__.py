"""Asks a target again without a hint that it refused, and remembers that."""

from sseproxy.exchange.hints.negotiation import Hints

__all__ = ["Hints"]
