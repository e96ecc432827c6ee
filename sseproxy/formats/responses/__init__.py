"""OpenAI Responses."""

from sseproxy.formats.base import Format
from sseproxy.formats.responses.decode import ResponsesDecoder
from sseproxy.formats.responses.encode import ResponsesWriter
from sseproxy.formats.responses.parse import parse
from sseproxy.formats.responses.render import render
from sseproxy.formats.responses.wire import ResponsesWatcher, ResponsesWire

FORMAT = Format(ResponsesWire(), ResponsesWatcher, ResponsesWriter, ResponsesDecoder, parse, render)
