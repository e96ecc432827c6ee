"""The sources and citations of a provider's own web search."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from sseproxy.core.jsontext import Json
from sseproxy.core.model import Citation, Part, Search, Text, WebSource
from sseproxy.formats.sequencer import Sequencer


def source_of(url: Any, title: Any = None) -> WebSource | None:
    """Returns None for a source without an address, such as a vendor's weather service."""
    return WebSource(url, title if isinstance(title, str) else "") if url and isinstance(url, str) else None


class Grounding:
    """A reply's searches and citations, for the formats that give them once, by their place in the whole text."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.queries: list[str] = []
        self.sources: dict[str, WebSource] = {}  # by address
        self.citations: list[Citation] = []
        texts, before = [], 0
        for part in parts:
            if isinstance(part, Search):
                self.queries += [part.query] if part.query else []
                self.sources |= {source.url: source for source in part.sources}
            elif isinstance(part, Text):
                for citation in citations_of(part):
                    self.citations.append(replace(citation, start=before + citation.start, end=before + citation.end))
                    if citation.source.title or citation.source.url not in self.sources:
                        self.sources[citation.source.url] = citation.source
                texts.append(part.text)
                before += len(part.text)
        self.text = "".join(texts) if self.citations else ""


def citations_of(text: Text) -> list[Citation]:
    """Returns the citations, clipped to the text, which a stop sequence may have cut."""
    length = len(text.text)
    return [replace(each, start=min(each.start, length), end=min(each.end, length)) for each in text.citations]


def cite_annotation(out: Sequencer, fields: Json) -> None:
    """Reads a citation. Its fields are the same in both of OpenAI's formats."""
    if source := source_of(fields.get("url"), fields.get("title")):
        out.cite(source, fields.get("start_index"), fields.get("end_index"))
    else:
        out.drop("annotations")


def annotation_fields(citation: Citation) -> Json:
    url, title = citation.source.url, citation.source.title
    return {"url": url, "title": title or url, "start_index": citation.start, "end_index": citation.end}
