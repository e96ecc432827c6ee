"""Bedrock's Converse, which only providers speak."""

from sseproxy.formats.converse.decode import ConverseClassifier, ConverseDecoder
from sseproxy.formats.converse.render import ConverseWire, render
from sseproxy.formats.interfaces import Format, no_clients

FORMAT = Format(ConverseWire(), ConverseClassifier, no_clients, ConverseDecoder, no_clients, render)
