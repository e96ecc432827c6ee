"""OpenAI Chat Completions."""

from sseproxy.formats.base import Format
from sseproxy.formats.openai.decode import ChatDecoder
from sseproxy.formats.openai.encode import ChatWriter
from sseproxy.formats.openai.parse import parse
from sseproxy.formats.openai.render import render
from sseproxy.formats.openai.wire import ChatWatcher, ChatWire

FORMAT = Format(ChatWire(), ChatWatcher, ChatWriter, ChatDecoder, parse, render)
