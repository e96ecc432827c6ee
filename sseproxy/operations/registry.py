"""The operations, by the name that a request and its record carry."""

from sseproxy.operations.conversations import GENERATE, STORED_OPERATIONS, Compact, Count
from sseproxy.operations.embeddings import Embed
from sseproxy.operations.operation import Operation
from sseproxy.operations.other_routes import OTHER_ROUTES

OPERATIONS: dict[str, Operation] = {
    each.name: each for each in (GENERATE, Count(), Compact(), *STORED_OPERATIONS, Embed(), *OTHER_ROUTES)
}
