"""Anthropic Messages."""

from sseproxy.formats.anthropic.classify import AnthropicClassifier
from sseproxy.formats.anthropic.decode import AnthropicDecoder
from sseproxy.formats.anthropic.encode import AnthropicWriter
from sseproxy.formats.anthropic.parse import parse
from sseproxy.formats.anthropic.render import render
from sseproxy.formats.anthropic.resume import AnthropicSplicer
from sseproxy.formats.anthropic.wire import AnthropicWire
from sseproxy.formats.interfaces import Format

FORMAT = Format(
    AnthropicWire(), AnthropicClassifier, AnthropicWriter, AnthropicDecoder, parse, render, AnthropicSplicer
)
