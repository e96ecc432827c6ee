"""The delay that a gateway adds, and its memory."""

from tests.benchmark.job import Job
from tests.benchmark.load import Load, delays, percentile
from tests.benchmark.processes import Tree
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import scaled
from tests.benchmark.script import Script

# Streams at once, events a second on each, events in each, and streams in turn on each connection.
LEVELS = [(1, 50, 2, 100), (75, 50, 100, 3), (500, 4, 16, 2)]
FIGURES = ["First output, p50", "First output, p99", "Event, p50", "Event, p99"]


def run(rig):
    with rig.gateways() as gateways:
        # Memory comes first, while the processes are fresh.
        held = [[each.name, *attempt(each.name, memory, rig, each, cells=3)] for each in gateways if each.pid]
        rows = [row for level in LEVELS for row in level_rows(rig, gateways, *level)]
    note = (
        "Milliseconds, for `openai` passthrough. The rows marked direct have no gateway; the others show what is added "
        "to them. First output counts from the request, and an event from the provider's write to the client's read."
    )
    yield Table("Added delay", note, ["Streams", "Events a second, each", "Gateway", *FIGURES], rows)
    note = "Megabytes, as the proportional set size of all of the gateway's processes."
    yield Table("Memory", note, ["Gateway", "Idle", "Open streams", "With those open"], held)


def level_rows(rig, gateways, streams, rate, events, repeats):
    script = Script(scaled(events, rig.scale.length), gap=1 / rate, stamped=True)
    lanes = scaled(streams, rig.scale.streams)
    load = Load(Job(script=script), lanes, scaled(repeats, rig.scale.length), ramp=script.events * script.gap)
    direct = percentiles(load, rig.direct)

    def added(gateway):
        return [figure - base for figure, base in zip(percentiles(load, gateway), direct, strict=True)]

    yield [lanes, rate, rig.direct.name, *direct]
    for gateway in gateways:
        yield [lanes, rate, gateway.name, *attempt(gateway.name, added, gateway, cells=len(FIGURES))]


def percentiles(load, gateway):
    calls = load.run(gateway)
    first_outputs = [call.events[0][1] - call.started for call in calls]
    return [percentile(values, rank) for values in (first_outputs, delays(calls)) for rank in (50, 99)]


def memory(rig, gateway):
    tree, samples = Tree(gateway.pid), []
    idle = tree.megabytes()

    def watch(calls):
        samples.append((sum(call.status == 200 and not call.ended for call in calls), tree.megabytes()))

    job = Job(script=Script(10, gap=0.4 * rig.scale.length))
    Load(job, scaled(500, rig.scale.streams), ramp=rig.scale.length).run(gateway, watch)
    return [idle, *max(samples)]
