"""The one line that each request leaves in the log, and where the log goes."""

import json
import logging
import re
import sys
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from sseproxy.core.record import Record
from sseproxy.monitoring.stderr import STDERR, json_line, timestamp

logger = logging.getLogger("sseproxy")

_BARE = re.compile(r"[\w./:@,+-]+", re.ASCII)


def take_over(log_format: str) -> None:
    """For `serve`, which owns its process: nothing that is written to standard error can block from now on."""
    STDERR.as_json = log_format == "json"
    sys.stderr = STDERR
    logging.lastResort = _TO_STDERR


def to_logger(log_format: str, record: Record) -> bool:
    """Says whether the program has set up logging, so that the line went somewhere."""
    if is_wanted := logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", _json(record) if log_format == "json" else line(record))
    return is_wanted


def to_stderr(log_format: str, record: Record) -> None:
    """For a gateway that is the whole program, where nobody else may have set up logging."""
    if not to_logger(log_format, record):
        as_json = log_format == "json"
        _write(_json(record) if as_json else f"{timestamp()} {line(record)}", as_json)


def line(record: Record) -> str:
    """`name=value` pairs. Anything unusual is a JSON string, so that no text can break the line or add a pair."""
    tokens = record.tokens
    pairs = _fields(record) | {
        "stream": "true" if record.stream else "false",
        "tokens": tokens and f"{tokens.input}+{tokens.output}",
        "usd": None if record.usd is None else f"{record.usd:.9f}".rstrip("0").rstrip("."),
        "repairs": ",".join(record.repairs) or None,
        "dropped": ",".join(record.dropped) or None,
        "tags": ",".join(f"{name}={value}" for name, value in record.tags.items()) or None,
    }
    return " ".join([f"{name}={_quoted(str(value))}" for name, value in pairs.items() if value is not None])


def _write(text: str, as_json: bool) -> None:
    if sys.stderr is STDERR or sys.stderr is sys.__stderr__:
        logging.lastResort = _TO_STDERR  # under another's server too, a warning must not wait for a full pipe
        STDERR.as_json = as_json
        STDERR.line(text)
    else:  # the program has redirected it
        with suppress(OSError):
            sys.stderr.write(f"{text}\n")


def _json(record: Record) -> str:
    tokens = record.tokens and asdict(record.tokens)
    return json_line(level="info", message="request", **_fields(record) | {"tokens": tokens})


def _fields(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "status": record.status,
        "ending": record.ending,
        "flaw": record.flaw,
        "client": record.client_format,
        "stream": record.stream,
        "key": record.key,
        "model": record.model,
        "target": "local" if record.local else record.target,
        "attempts": len(record.attempts),
        "tokens": record.tokens,
        "ms": round(record.seconds * 1000),
        "usd": record.usd,
        "user": record.user,
        "tags": record.tags,
        "caller_id": record.caller_request_id,
        "provider_id": record.attempts[-1].request_id if record.attempts else None,
        "repairs": record.repairs,
        "dropped": record.dropped,
        "error": record.error,
    }


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else json.dumps(value)


class _ToStderr(logging.Handler):
    """Gets only the messages for which the program has set up no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        STDERR.line(json_line(level=record.levelname.lower(), message=text) if STDERR.as_json else text)


_TO_STDERR = _ToStderr(logging.WARNING)
