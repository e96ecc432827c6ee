"""Posts alerts to the operator's webhook, and settles which worker says that the ledger is failing."""

import logging
import os
import re
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from sseproxy.monitoring.spool import Spool
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.store import LedgerConnection

Event = Literal["budget_near", "budget_spent", "provider_down", "provider_back", "ledger_failing"]

TIMEOUT = 10.0
PAUSES = (1.0, 5.0)  # before the further tries of an alert that was certainly not taken
MAX_WAITING = 1000
DUTY_NOTE = "alert-duty-1"
DUTY_SECONDS = 6.0  # the lease of the worker on duty
RENEW_SECONDS = 1.0
CALM_SECONDS = 5.0  # a ledger that fails again sooner has not been back
_NO_BRACKETS = str.maketrans("<>", "[]")  # as in Slack's <!channel> and Discord's <@123>
# The starts of a mention, which an email address is not, and the middle of a Markdown link.
_MARKUP = re.compile(r"(?<![a-zA-Z0-9])@|@(?=everyone|here)|\](?=\()")

log = logging.getLogger("sseproxy")


class Alert(NamedTuple):
    event: Event
    text: str


class Webhook:
    def __init__(self) -> None:
        self.address: str | None = None
        self.ca_file: Path | None = None
        self._spool = Spool(_post_all, limit=MAX_WAITING, pause=0, thread_name="sseproxy-alerts")

    def send(self, alert: Alert) -> None:
        """Returns at once."""
        if self.address and not self._spool.put((self.address, self.ca_file, alert)):
            log.error("The alert %s was dropped, since %d are waiting for the webhook", alert.event, MAX_WAITING)


def _post_all(alerts: list[tuple[str, Path | None, Alert]]) -> None:
    for address, ca_file, alert in alerts:
        _post(address, _also_trusting(ca_file) if ca_file else None, alert)


def _also_trusting(ca_file: Path) -> ssl.SSLContext:
    tls = ssl.create_default_context()
    with suppress(OSError):  # it was readable when the configuration was loaded
        tls.load_verify_locations(ca_file)
    return tls


def _post(address: str, tls: ssl.SSLContext | None, alert: Alert) -> None:
    """The address is a secret. urllib3 would log it, and so may an exception's text."""
    from urllib import request
    from urllib.error import URLError

    # These handlers follow no redirect, which would turn the POST into a GET that seems to work.
    opener = request.OpenerDirector()
    https = request.HTTPSHandler(context=tls)
    for handler in request.ProxyHandler(), request.HTTPHandler(), https, request.UnknownHandler():
        opener.add_handler(handler)
    body = msgspec.json.encode({"event": alert.event, "text": _as_plain_text(alert.text)})
    headers = {"content-type": "application/json", "user-agent": "sseproxy"}
    for pause in (*PAUSES, None):
        try:
            with opener.open(request.Request(address, body, headers), timeout=TIMEOUT) as response:
                if response.status < 300:
                    return
                cause, may_retry = f"status {response.status}", response.status in (429, 503)
        except URLError as error:  # before the request was sent
            cause, may_retry = type(error.reason).__name__, True
        except Exception as error:
            cause, may_retry = type(error).__name__, False
        if pause is None or not may_retry:
            break
        time.sleep(pause)
    log.error("The webhook did not take the alert %s (%s): %s", alert.event, cause, alert.text)


def _as_plain_text(text: str) -> str:
    """Callers choose some of the names in an alert. A chat must not take one for a mention or a link."""
    return _MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", text.translate(_NO_BRACKETS))


class LedgerAlarm:
    """A failing ledger cannot settle who tells of it. So one worker is put on duty while it works.

    A worker that has never reached the ledger tells too, unless another on its machine has left a mark in `folder`.
    """

    def __init__(self, connection: LedgerConnection, webhook: Webhook, folder: Path | None) -> None:
        self._connection, self._webhook = connection, webhook
        self._mark = folder / "ledger-failing" if folder else None
        self._name = os.urandom(8).hex()
        self._is_on_duty = True
        self._renew_at = 0.0
        self._failed_at: float | None = None  # last seen, in the failure that is going on

    def check(self) -> None:
        now = time.monotonic()
        if self._webhook.address and now >= self._renew_at:
            self._renew_at = now + RENEW_SECONDS
            self._connection.ask(self._renew)
        if problem := self._connection.problem:
            if self._failed_at is None and self._is_on_duty and self._is_first_on_machine():
                text = f"The ledger is failing. Requests go on, and their rows wait in memory. {problem}"
                self._webhook.send(Alert("ledger_failing", text))
            self._failed_at = now
        elif self._failed_at is not None and now > self._failed_at + CALM_SECONDS:
            self._failed_at = None
            if self._mark:
                with suppress(OSError):
                    self._mark.unlink()

    def resign(self) -> None:
        if self._webhook.address and self._is_on_duty:
            self._connection.ask(lambda ledger: self._renew(ledger, seconds=0))

    def _renew(self, ledger: Ledger, seconds: float = DUTY_SECONDS) -> None:
        now, note = time.time(), ledger.note(DUTY_NOTE)
        holder, until = msgspec.json.decode(note, type=tuple[str, float]) if note else (self._name, now)
        is_held = now < until <= now + 2 * DUTY_SECONDS  # a lease that is longer came from a wrong clock
        is_free = holder == self._name or not is_held
        lease = msgspec.json.encode((self._name, now + seconds)).decode()
        self._is_on_duty = is_free and ledger.amend(DUTY_NOTE, note, lease)

    def _is_first_on_machine(self) -> bool:
        try:
            if self._mark:
                self._mark.touch(exist_ok=False)
        except OSError as error:  # on a full disk it is better to tell twice than never
            return not isinstance(error, FileExistsError)
        return True
