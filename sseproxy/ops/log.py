"""The one line that each request leaves in the log."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from sseproxy.core.record import Record

logger = logging.getLogger("sseproxy")

_BARE = re.compile(r"[\w./:@,+-]+", re.ASCII)


def report(record: Record, on_complete: Callable[[Record], object] | None, *, to_stderr: bool = False) -> None:
    """`to_stderr` is for a gateway that is the whole program, where nobody else sets up logging."""
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", line(record))
    elif to_stderr:
        with suppress(OSError):
            sys.stderr.write(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {line(record)}\n")
    if on_complete:
        try:
            on_complete(record)
        except Exception:
            logger.exception("on_complete failed for request %s", record.id)


def line(record: Record) -> str:
    """`name=value` pairs. Anything unusual is a JSON string, so that no text can break the line or add a pair."""
    tokens = record.tokens
    pairs = {
        "id": record.id,
        "status": record.status,
        "ending": record.ending,
        "client": record.client_format,
        "stream": "true" if record.stream else "false",
        "key": record.key,
        "model": record.model,
        "target": "local" if record.local else record.target,
        "attempts": len(record.attempts),
        "tokens": tokens and f"{tokens.input}+{tokens.output}",
        "ms": round(record.seconds * 1000),
        "repairs": ",".join(record.repairs) or None,
        "dropped": ",".join(record.dropped) or None,
        "error": record.error,
    }
    return " ".join(f"{name}={_quoted(str(value))}" for name, value in pairs.items() if value is not None)


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else json.dumps(value)
