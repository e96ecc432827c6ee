"""What it costs to keep an answer, and how far a reader on another worker lags."""

import tempfile
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from tests.benchmark import cpu
from tests.benchmark.features import FIGURES, compared
from tests.benchmark.job import Job
from tests.benchmark.load import Load, delays, percentile
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import scaled
from tests.benchmark.script import Script

NEW_NAME = "n" * 32  # each request has one of its own in the place of this


class NamedLoad(Load):
    """A request to a gateway that has `NEW_NAME` among its headers is kept under a name of its own."""

    def requests(self, gateway):
        request = self.job.request(gateway)
        return lambda: request.replace(NEW_NAME.encode(), uuid4().hex.encode())


def run(rig):
    with tempfile.TemporaryDirectory(prefix="sseproxy-") as folder:
        store = {"stored_responses": str(Path(folder, "responses.db"))}
        with rig.sseproxy(**store) as plain, rig.sseproxy(**store) as other:
            kept = replace(other, headers={"idempotency-key": NEW_NAME})
            rows = [[client, *cost(rig, plain, kept, client), "1.5"] for client in ("openai", "anthropic")]
            note = "Microseconds of CPU for a paced event from an `openai` provider, kept in SQLite."
            yield Table("A kept answer", note, ["Client", *FIGURES], rows)

            note = "Milliseconds from the provider's write to a reader on another worker than the answer's writer."
            rows = [[*attempt("the lag", lag, rig, kept, plain, cells=2), 150]]
            yield Table("A reader's lag", note, ["p50", "p99", "Target for p99"], rows)

            note = "Milliseconds of CPU to write and read one kept answer that comes in a burst."
            rows = [attempt("the growth", growth, rig, kept, cells=4)]
            yield Table("A kept answer's length", note, ["Events", "CPU", "At ten times the length", "Ratio"], rows)


def cost(rig, plain, kept, client):
    load, events = cpu.loads(rig, client, "openai")["Paced event"]
    kept = replace(kept, headers={"idempotency-key": NEW_NAME + client})  # the warm-up sends this name as it is
    return compared(rig, plain, kept, (NamedLoad(**vars(load)), events))


def lag(rig, writing, reading):
    job, name = Job(script=Script(scaled(400, rig.scale.length), gap=0.02, stamped=True)), uuid4().hex
    Load(job).send(replace(writing, headers={"idempotency-key": name, "prefer": "respond-async"}))
    calls = Load(job, lanes=scaled(10, rig.scale.streams)).run(replace(reading, headers={"idempotency-key": name}))
    return [percentile(delays(calls), rank) for rank in (50, 99)]


def growth(rig, gateway):
    events, repeats = scaled(2000, rig.scale.length), scaled(4, rig.scale.work)
    loads = [NamedLoad(Job(script=Script(length)), repeats=repeats) for length in (events, 10 * events)]
    short, long = (rig.cpu(gateway, load) * 1000 / repeats for load in loads)
    return [events, short, long, f"{long / short:.1f}"]
