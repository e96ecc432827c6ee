"""Anthropic Messages."""

from sseproxy.formats.anthropic.decode import AnthropicClassifier, AnthropicDecoder
from sseproxy.formats.anthropic.encode import AnthropicSplicer, AnthropicWriter
from sseproxy.formats.anthropic.parse import parse
from sseproxy.formats.anthropic.render import render
from sseproxy.formats.anthropic.wire import AnthropicWire
from sseproxy.formats.interfaces import Format

FORMAT = Format(
    AnthropicWire(), AnthropicClassifier, AnthropicWriter, AnthropicDecoder, parse, render, AnthropicSplicer
)
