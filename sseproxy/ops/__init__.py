"""The operator's side: ledger, limits, metrics and status page. All of it is fed by the one `Record`."""

from sseproxy.ops.operations import Operations
from sseproxy.ops.workers import shared_between_workers

__all__ = ["Operations", "shared_between_workers"]
