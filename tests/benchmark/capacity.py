"""How many busy streams a worker carries, what it does with more, and how two workers share them."""

from urllib.parse import urlsplit

from tests.benchmark.job import Failed, Job
from tests.benchmark.load import Load, delays, percentile
from tests.benchmark.processes import Tree
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import scaled
from tests.benchmark.script import Script

RATE = 50  # events a second on each stream
LIMIT = 50  # ms of delay at p99
STEP, MOST = 25, 500  # a worker takes 512 streams unless told otherwise
GRACE = 8  # seconds that a stream may run over before it is given up
BEYOND = (500, 1000)
OUTCOME = ["Whole", "Refused", "Late", "Broken", "Events a second", "Delay, p50", "Delay, p99", "First output, p99"]


def run(rig):
    with rig.gateways() as gateways:
        carried = [[gateway.name, *most_streams(rig, gateway)] for gateway in gateways]
        trials = [(rig.direct, MOST), *((gateways[0], streams) for streams in BEYOND)]
        loads = [(gateway, paced(rig, streams)) for gateway, streams in trials]
        beyond = [[gateway.name, load.lanes, *outcome(rig, load, gateway)] for gateway, load in loads]
    note = (
        f"The most streams of {RATE} events a second, in steps of {scaled(STEP, rig.scale.streams)} up to "
        f"{scaled(MOST, rig.scale.streams)}, that all arrived whole with a p99 delay under {LIMIT} ms. "
        "The delay includes the load generator's own."
    )
    yield Table("Capacity of one worker", note, ["Gateway", "Streams", "Delay, p99, ms"], carried)
    note = (
        f"Refused is a 429 or 503 with `Retry-After`. Late is still waiting or streaming {GRACE} s after the last was "
        "due to end. Events a second are those delivered while all streams were due to be open. Times are in ms. "
        "The direct row shows what the load generator and the provider manage alone."
    )
    yield Table("At the limit and past it", note, ["Gateway", "Streams", *OUTCOME], beyond)

    with rig.sseproxy(workers=2) as gateway:
        arrivals = {"at once": 0, f"over {2 * rig.scale.length:g} s": 2}
        loads = [(name, paced(rig, streams, ramp, 2.5)) for streams in (20, 300) for name, ramp in arrivals.items()]
        rows = [[load.lanes, name, *attempt("two workers", shares, load, gateway, cells=2)] for name, load in loads]
    note = "The streams that each of two workers took."
    yield Table("Two workers", note, ["Streams", "Arriving", "Busier worker", "Other worker"], rows)


def paced(rig, streams, ramp=2, seconds=5):
    ramp, seconds = ramp * rig.scale.length, seconds * rig.scale.length
    job = Job(script=Script(scaled(RATE, seconds), gap=1 / RATE, stamped=True))
    return Load(job, scaled(streams, rig.scale.streams), ramp=ramp, patience=ramp + seconds + GRACE)


def most_streams(rig, gateway):
    best, low, high = [0, None], 0, MOST // STEP + 1
    while high - low > 1:
        middle = (low + high) // 2
        load = paced(rig, middle * STEP)
        found = dict(zip(OUTCOME, outcome(rig, load, gateway), strict=True))
        if found["Whole"] == load.lanes and found["Delay, p99"] < LIMIT:
            best, low = [load.lanes, found["Delay, p99"]], middle
        else:
            high = middle
    return best


def outcome(rig, load, gateway):
    rig.rest(gateway)
    calls = load.send(gateway)
    whole = sum(is_whole(load.job, call) for call in calls)
    refused = sum(call.status in (429, 503) and "retry-after" in call.headers for call in calls)
    late = sum(not call.ended and not call.closed for call in calls)
    begin, end = calls[0].started + load.ramp, calls[0].started + load.job.script.events / RATE
    delivered = sum(begin <= arrived < end for call in calls for _, arrived in call.events)
    first_outputs = [call.events[0][1] - call.started for call in calls if call.events]
    waits = delays(calls)
    counts = [whole, refused, late, load.lanes - whole - refused - late, round(delivered / (end - begin))]
    return [*counts, percentile(waits, 50), percentile(waits, 99), percentile(first_outputs, 99)]


def is_whole(job, call):
    try:
        job.verify([call])
    except Failed:
        return False
    return True


def shares(load, gateway):
    tree, found = Tree(gateway.pid), []

    def watch(calls):
        # A connection stays with its worker, so the count can wait until it disturbs nothing.
        if len(calls) == load.lanes and all(call.ended for call in calls):
            found[:] = tree.connections(urlsplit(gateway.url).port)

    load.run(gateway, watch)
    return sorted(found, reverse=True)
