"""A provider's own compaction of a conversation."""

from sseproxy.formats.interfaces import ClientRequest, Destination, Format
from sseproxy.operations.operation import Operation
from sseproxy.translate.bodies import Translation, for_provider


class Compact(Operation):
    name = "compact"
    writes_text = True

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        return for_provider(asked, client, upstream, to)
