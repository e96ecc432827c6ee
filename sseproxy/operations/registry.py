"""The operations, by the name that a request and its record carry."""

from sseproxy.operations.conversations import Compact, Count, Generate
from sseproxy.operations.embeddings import Embed
from sseproxy.operations.operation import Operation
from sseproxy.operations.other_routes import OTHER_ROUTES

OPERATIONS: dict[str, Operation] = {
    each.name: each for each in (Generate(), Count(), Compact(), Embed(), *OTHER_ROUTES)
}
