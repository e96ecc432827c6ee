"""Citations of web pages, whose fields are the same in both of OpenAI's formats."""

from sseproxy.core.jsontext import Json
from sseproxy.core.model import Citation
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import source_of


def cite_annotation(out: Sequencer, fields: Json) -> None:
    if source := source_of(fields.get("url"), fields.get("title")):
        out.cite(source, fields.get("start_index"), fields.get("end_index"))
    else:
        out.drop("annotations")


def annotation_fields(citation: Citation) -> Json:
    url, title = citation.source.url, citation.source.title
    return {"url": url, "title": title or url, "start_index": citation.start, "end_index": citation.end}
