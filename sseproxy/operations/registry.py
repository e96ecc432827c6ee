"""The operations, by the name that a request and its record carry."""

from sseproxy.operations.compact import Compact
from sseproxy.operations.count import Count
from sseproxy.operations.embed import Embed
from sseproxy.operations.generate import Generate
from sseproxy.operations.operation import Operation
from sseproxy.operations.other_routes import OTHER_ROUTES

OPERATIONS: dict[str, Operation] = {
    each.name: each for each in (Generate(), Count(), Compact(), Embed(), *OTHER_ROUTES)
}
