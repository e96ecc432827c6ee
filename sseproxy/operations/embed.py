"""Embeddings, between a client and a provider that spell them alike."""

from sseproxy.core.errors import CallerError
from sseproxy.formats.interfaces import ClientRequest, Destination, Format
from sseproxy.operations.operation import Operation
from sseproxy.translate.bodies import Translation


class Embed(Operation):
    name = "embed"

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        if client.wire.embeddings != upstream.wire.embeddings:
            raise self.unsupported(upstream)
        return super().body(asked, client, upstream, to)

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(400, f"Embeddings are not translated, and this provider speaks {upstream.wire.name}.")
