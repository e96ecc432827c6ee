"""OpenAI Chat Completions."""

from dataclasses import replace

from sseproxy.formats.interfaces import Format
from sseproxy.formats.openai.classify import ChatClassifier
from sseproxy.formats.openai.decode import ChatDecoder
from sseproxy.formats.openai.encode import ChatSplicer, ChatWriter
from sseproxy.formats.openai.other_routes import OtherRoutesWire
from sseproxy.formats.openai.parse import parse
from sseproxy.formats.openai.render import render
from sseproxy.formats.openai.wire import ChatWire

FORMAT = Format(ChatWire(), ChatClassifier, ChatWriter, ChatDecoder, parse, render, ChatSplicer)
OTHER_ROUTES = replace(FORMAT, wire=OtherRoutesWire())
