"""The operations, by the name that a request and its record carry."""

from sseproxy.operations.conversations import COMPACT, COUNT, GENERATE, KEPT_OPERATIONS, STORED_OPERATIONS
from sseproxy.operations.embeddings import EMBED
from sseproxy.operations.operation import Operation
from sseproxy.operations.other_routes import OTHER_ROUTES

OPERATIONS: dict[str, Operation] = {
    each.name: each for each in (GENERATE, COUNT, COMPACT, *STORED_OPERATIONS, *KEPT_OPERATIONS, EMBED, *OTHER_ROUTES)
}
