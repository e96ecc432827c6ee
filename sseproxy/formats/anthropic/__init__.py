"""Anthropic Messages."""

from sseproxy.formats.anthropic.decode import AnthropicDecoder
from sseproxy.formats.anthropic.encode import AnthropicWriter
from sseproxy.formats.anthropic.parse import parse
from sseproxy.formats.anthropic.render import render
from sseproxy.formats.anthropic.wire import AnthropicWatcher, AnthropicWire
from sseproxy.formats.base import Format

FORMAT = Format(AnthropicWire(), AnthropicWatcher, AnthropicWriter, AnthropicDecoder, parse, render)
