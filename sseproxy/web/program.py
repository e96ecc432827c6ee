"""The gateway as a whole program: it keeps its stores by default, logs by itself, and can reload."""

import logging
import os
import time

from sseproxy.config import Config
from sseproxy.config.loading import path_from_variable
from sseproxy.core.errors import ConfigError
from sseproxy.monitoring.log import take_over, to_stderr
from sseproxy.server.folder import shared_folder
from sseproxy.web.gateway import Gateway
from sseproxy.web.setup import Parts, Setup

log = logging.getLogger("sseproxy")


class Program(Gateway):
    def __init__(self, config: Config) -> None:
        self._assemble(config.as_program(), Parts(log_request=to_stderr, metrics_folder=shared_folder))
        self._is_worker = False  # a master only hands its state on to the workers that it forks

    def check(self) -> None:
        """Refuses a store that can never be used."""
        resources = self._current().resources
        resources.recorder.check()
        for store in resources.stores():
            store.check()

    def say_what_is_kept(self) -> None:
        if store := self._current().resources.store:
            log.warning(
                "Prompts and answers of Responses clients are kept in %s for %d days, and answers with an "
                "Idempotency-Key for %g seconds; %s",
                store.location,
                store.server.stored_responses_days,
                store.server.kept_answers_seconds,
                "stored_responses = false turns that off",
            )

    def start(self, worker: object) -> None:
        setup = self._current()
        self._is_worker = True
        setup.resources.drain.worker = worker
        setup.resources.recorder.start()
        setup.access.keys.start()
        self._note_reload(setup.resources.reload_failure)

    def reload(self, config: Config) -> None:
        """Builds everything and then swaps, or raises and changes nothing."""
        config, old = config.as_program(), self._current()
        new = Setup(config, old.parts, old.resources, before=old)
        old.resources.reload(config)
        self._setup = new
        old.backends.http.close()  # open streams keep their connections, and close them when they end
        take_over(config.server.log_format)
        if old.config.keys and not (config.keys or config.server.no_auth or self._is_worker):
            log.warning("[keys] is now empty, but a key is still needed; only no_auth = true lifts that")
        self._note_reload(None)

    def reload_failed(self, error: ConfigError) -> None:
        self._note_reload((time.time(), str(error)))

    def _note_reload(self, failure: tuple[float, str] | None) -> None:
        resources = self._current().resources
        resources.reload_failure = failure
        if self._is_worker:
            resources.recorder.metrics.reloaded(failure is None)

    def _current(self) -> Setup:
        if not self._setup:
            raise RuntimeError("the gateway has been closed")
        return self._setup


def create_app(path: str | os.PathLike[str] | None = None) -> Gateway:
    """The WSGI app for a configuration file, by default the one that $SSEPROXY_CONFIG names or holds."""
    if not (path := path or path_from_variable()):
        raise ConfigError("no configuration: pass the path of a TOML file, or set SSEPROXY_CONFIG to it")
    app = Program(Config.from_file(path))
    app.say_what_is_kept()
    return app
