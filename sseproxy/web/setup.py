"""All that a gateway makes of its configuration, and one request's visit to it."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from werkzeug import Request

from sseproxy.accounting.recorder import Recorder
from sseproxy.config import Config
from sseproxy.core.record import Record
from sseproxy.engine.call import Owner
from sseproxy.engine.engine import Sink, Step
from sseproxy.engine.outbound import Backends
from sseproxy.engine.slots import Slots
from sseproxy.engine.steps import gateway_engine
from sseproxy.formats import registry
from sseproxy.formats.interfaces import Format
from sseproxy.monitoring.log import to_logger
from sseproxy.monitoring.traces import Tracer
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.server.host import Drain
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.responses.store import Store, responses_location
from sseproxy.upstream import threads
from sseproxy.web.access import Access, Identify
from sseproxy.web.hooks import OnRequest, as_sink, run_hook

TIDY_SECONDS = 60  # between looks for what has expired in a store that gets no writes

log = logging.getLogger("sseproxy")


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What the program around a gateway supplies."""

    identify: Identify | None = None
    on_request: OnRequest | None = None
    answer_hook: Step | None = None  # the step that calls `on_answer`
    on_complete: Sink | None = None
    log_request: Callable[[str, Record], object] = to_logger  # takes the log's format too
    metrics_folder: Callable[[], Path | None] = lambda: None  # where workers leave their metrics for each other


class Resources:
    """What outlives a reload. It opens nothing and starts no thread until a request needs that."""

    def __init__(self, config: Config, parts: Parts) -> None:
        server = config.server
        self.cooldowns = Cooldowns()
        self.recorder = Recorder(config, self.cooldowns, parts.metrics_folder)
        self.store = Store(location, server) if (location := responses_location(config)) else None
        self.answers = AnswerStore(location, server) if location else None
        self.slots = Slots(server.max_streams, self.recorder.add_streams)
        self.drain = Drain(server.drain_timeout)
        self.reload_failure: tuple[float, str] | None = None  # when and why the last reload changed nothing

    def reload(self, config: Config) -> None:
        """Raises a `ConfigError` before it changes anything."""
        if responses_location(config) != (self.store.location if self.store else None):
            log.warning("server.stored_responses has changed; that takes effect at the next start")
        self.recorder.reload(config)
        for store in self.stores():
            store.server = config.server

    def close(self) -> None:
        self.slots.close()
        self.recorder.close()
        for store in self.stores():
            store.close()

    def tidy(self, record: Record) -> None:
        """The last sink. Now and then a request removes what has expired, once its client has the answer."""
        for store in self.stores():
            if time.monotonic() > store.tidied_at + TIDY_SECONDS:
                store.tidied_at = time.monotonic()
                store.tidy()

    def stores(self) -> list[Store | AnswerStore]:
        """Those of `stored_responses`."""
        return [each for each in (self.store, self.answers) if each]


class Setup:
    """What one configuration decides. A request keeps the setup that it began with."""

    def __init__(self, config: Config, parts: Parts, resources: Resources, before: "Setup | None" = None) -> None:
        self.config, self.parts, self.resources = config, parts, resources
        self.backends = Backends(config, resources.cooldowns)
        self.access: Access = Access(config, parts.identify, before.access if before else None)
        self._tracer = Tracer(config) if config.server.otlp_endpoint else None
        sinks: list[Sink] = [partial(parts.log_request, config.server.log_format)]
        if parts.on_complete:
            sinks.append(as_sink(parts.on_complete))
        sinks.append(resources.tidy)
        self.engine = gateway_engine(
            backends=self.backends,
            slots=resources.slots,
            recorder=resources.recorder,
            store=resources.store,
            answers=resources.answers,
            tracer=self._tracer,
            hook=partial(run_hook, parts.on_request) if parts.on_request else None,
            answer_hook=parts.answer_hook,
            sinks=sinks,
        )

    def close(self) -> None:
        self.resources.close()
        if self._tracer:
            self._tracer.close()
        self.backends.http.close()
        self.access.keys.close()
        threads.end_idle()


@dataclass
class Visit:
    """A request, with what its route and its owner turned out to be."""

    request: Request
    setup: Setup
    owner: Owner
    route: Mapping[str, str] = field(default_factory=dict)  # the rule's `path`, and the parts that vary

    def guessed_client(self) -> Format:
        return registry.guessed(self.request.path.rstrip("/"), self.request.headers.get)
