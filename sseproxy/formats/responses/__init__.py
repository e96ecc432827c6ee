"""OpenAI Responses."""

from sseproxy.formats.interfaces import Format
from sseproxy.formats.responses.decode import ResponsesClassifier, ResponsesDecoder
from sseproxy.formats.responses.encode import ResponsesWriter
from sseproxy.formats.responses.parse import parse
from sseproxy.formats.responses.render import render
from sseproxy.formats.responses.resume import ResponsesSplicer
from sseproxy.formats.responses.wire import ResponsesWire

FORMAT = Format(
    ResponsesWire(), ResponsesClassifier, ResponsesWriter, ResponsesDecoder, parse, render, ResponsesSplicer
)
