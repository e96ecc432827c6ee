"""An LLM gateway whose answers end the way the client expects, exactly once.

What this module, `sseproxy.flask` and `sseproxy.testing` export is the public API. Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sseproxy.config import Config
from sseproxy.core.errors import ConfigError
from sseproxy.core.record import Record
from sseproxy.core.version import __version__

# These load Werkzeug and requests, which would double the time of a command such as `sseproxy usage`.
_ON_FIRST_USE = {
    "Gateway": "gateway",
    "relay": "relay",
    "create_app": "program",
    "User": "access",
    "Incoming": "hooks",
    "Refused": "hooks",
    "Answer": "answers",
    "ToolCall": "answers",
    "Failed": "direct",
    "Result": "direct",
}

if TYPE_CHECKING:
    from sseproxy.web.access import User
    from sseproxy.web.answers import Answer, ToolCall
    from sseproxy.web.direct import Failed, Result
    from sseproxy.web.gateway import Gateway
    from sseproxy.web.hooks import Incoming, Refused
    from sseproxy.web.program import create_app
    from sseproxy.web.relay import relay
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'sseproxy' has no attribute {name!r}")
        return getattr(import_module(f"sseproxy.web.{_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


__all__ = [
    "Answer",
    "Config",
    "ConfigError",
    "Failed",
    "Gateway",
    "Incoming",
    "Record",
    "Refused",
    "Result",
    "ToolCall",
    "User",
    "__version__",
    "create_app",
    "relay",
]
