"""The Gemini family: the Gemini API, Vertex AI and the Cloud Code envelope."""

from functools import partial

from sseproxy.formats.gemini.decode import GeminiClassifier, GeminiDecoder
from sseproxy.formats.gemini.encode import GeminiSplicer, GeminiWriter
from sseproxy.formats.gemini.parse import parse
from sseproxy.formats.gemini.render import render
from sseproxy.formats.gemini.wire import CloudCodeWire, GeminiWire, VertexWire
from sseproxy.formats.interfaces import Format

FORMATS = tuple(
    Format(
        wire,
        GeminiClassifier,
        GeminiWriter,
        GeminiDecoder,
        parse,
        partial(render, call_ids=wire.takes_call_ids, search_options=wire.search_options),
        GeminiSplicer,
    )
    for wire in (GeminiWire(), VertexWire(), CloudCodeWire())
)
