"""An LLM gateway whose answers end the way the client expects, exactly once.

What this module exports is the public API. Everything else is private.
"""

from sseproxy.config import Config
from sseproxy.errors import ConfigError
from sseproxy.record import Record
from sseproxy.version import __version__
from sseproxy.web.gateway import Gateway
from sseproxy.web.relay import relay
from sseproxy.web.standalone import create_app

__all__ = ["Config", "ConfigError", "Gateway", "Record", "__version__", "create_app", "relay"]
