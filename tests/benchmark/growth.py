"""Whether sseproxy's cost per unit, and its memory, stay level as the work grows."""

import time

from tests.benchmark.job import TURNS_PER_MB, Job
from tests.benchmark.load import Load
from tests.benchmark.processes import Tree
from tests.benchmark.report import Table, attempt, cell
from tests.benchmark.rig import scaled
from tests.benchmark.script import Script
from tests.support.questions import FORMATS

# Each format is passed through, and translated both from and to.
PAIRS = [(client, FORMATS[n - step]) for step in (0, 1) for n, client in enumerate(FORMATS)]

# The usual size, requests at that size and at ten times it, and the fields of the job.
WORK = {
    "Request, 4 to 40 MB": (4 * TURNS_PER_MB, 4, 1, lambda n: {"turns": n}),
    "Event, 2 to 20 MB": (2_000_000, 4, 1, lambda n: {"script": Script(1, width=n)}),
    "Events, 20,000 to 200,000": (20_000, 2, 1, lambda n: {"script": Script(n, width=1)}),
    "The same, folded": (20_000, 2, 1, lambda n: {"script": Script(n, width=1, must_stream=True), "stream": False}),
    "Tools, 100 to 1,000": (100, 40, 10, lambda n: {"tools": n}),
}


def run(rig):
    with rig.sseproxy() as gateway:
        # Memory comes first, since what the large requests leave free would hide its growth.
        yield stream_table(rig, gateway)
        yield slow_client_table(rig, gateway)
        yield ratio_table(rig, gateway)


def stream_table(rig, gateway):
    lengths = [scaled(events, rig.scale.work) for events in (2000, 20_000, 200_000)]
    rows = [[events, *attempt("a long stream", long_stream, gateway, events, cells=2)] for events in lengths]
    note = "Megabytes: the size of one passthrough stream, and the most memory that sseproxy held during it."
    return Table("Memory against a stream's length", note, ["Events", "Stream", "Memory"], rows)


def slow_client_table(rig, gateway):
    rows = [[each.name, *attempt(each.name, slow_client, rig, each, cells=3)] for each in (rig.direct, gateway)]
    note = (
        "Megabytes. The client reads nothing at first, and then the whole stream. What the provider could send "
        "meanwhile lies in the kernel's socket buffers, or in the memory that the gateway added."
    )
    return Table("A slow client", note, ["Gateway", "Stream", "Sent meanwhile", "Memory added meanwhile"], rows)


def ratio_table(rig, gateway):
    rows = [
        [*pair, *(attempt(f"{name}, {pair},", ratio, rig, gateway, pair, *work) for name, work in WORK.items())]
        for pair in PAIRS
    ]
    note = (
        "sseproxy's CPU per unit at ten times the size, divided by that at the usual size. "
        "In brackets, the ms of CPU for one request of each size."
    )
    if rig.scale.work != 1:
        note += f" All sizes were multiplied by {rig.scale.work:g} for this run."
    return Table("Growth", note, ["Client", "Provider", *WORK], rows)


def ratio(rig, gateway, pair, size, usual_repeats, tenfold_repeats, fields):
    def milliseconds(size, repeats):
        load = Load(Job(*pair, **fields(size)), repeats=repeats)
        return rig.cpu(gateway, load, settle=0.1) * 1000 / repeats  # a few requests leave little to do afterwards

    size = scaled(size, rig.scale.work)
    usual = milliseconds(size, scaled(usual_repeats, rig.scale.length))
    tenfold = milliseconds(10 * size, scaled(tenfold_repeats, rig.scale.length))
    return f"{tenfold / usual / 10:.2f} ({cell(usual)} to {cell(tenfold)})"


def long_stream(gateway, events):
    tree, samples = Tree(gateway.pid), []
    [call] = Load(Job(script=Script(events, width=1))).run(gateway, lambda _: samples.append(tree.megabytes()))
    return [len(call.body) / 1e6, max(samples)]


def slow_client(rig, gateway):
    script, pause = Script(400, width=scaled(160_000, rig.scale.work), stamped=True), 3 * rig.scale.length
    tree, samples = gateway.pid and Tree(gateway.pid), []

    def watch(calls):
        if tree and (not samples or time.monotonic() < calls[0].started + pause):
            samples.append(tree.megabytes())

    [call] = Load(Job(script=script), pause=pause).run(gateway, watch)
    sent = sum(left < call.started + pause for left, _ in call.events)
    return [len(call.body) / 1e6, sent * script.width / 1e6, max(samples) - samples[0] if tree else None]
