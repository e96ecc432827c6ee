"""How many busy streams a worker carries, what it does with more, and how two workers share them."""

from urllib.parse import urlsplit

from tests.benchmark import overload
from tests.benchmark.overload import OUTCOME, RATE, outcome, paced
from tests.benchmark.processes import Tree
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import scaled

LIMIT = 100  # ms of delay at p99
STEP, MOST = 25, 500  # a worker takes 512 streams unless told otherwise


def run(rig):
    with rig.gateways() as gateways:
        carried = [[gateway.name, *most_streams(rig, gateway)] for gateway in gateways]
    note = (
        f"The most streams of {RATE} events a second, in steps of {scaled(STEP, rig.scale.streams)} up to "
        f"{scaled(MOST, rig.scale.streams)}, that all arrived whole with a p99 delay under {LIMIT} ms. "
        "The delay includes the load generator's own."
    )
    yield Table("Capacity of one worker", note, ["Gateway", "Streams", "Delay, p99, ms"], carried)
    yield from overload.run(rig)

    with rig.sseproxy(workers=2) as gateway:
        arrivals = {"at once": 0, f"over {2 * rig.scale.length:g} s": 2}
        loads = [(name, paced(rig, streams, ramp, 2.5)) for streams in (20, 200) for name, ramp in arrivals.items()]
        rows = [[load.lanes, name, *attempt("two workers", shares, load, gateway, cells=2)] for name, load in loads]
    note = "The streams that each of two workers took."
    yield Table("Two workers", note, ["Streams", "Arriving", "Busier worker", "Other worker"], rows)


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


def shares(load, gateway):
    tree, found = Tree(gateway.pid), []

    def watch(calls):
        # A connection stays with its worker, so the count can wait until it disturbs nothing.
        if len(calls) == load.lanes and all(call.ended for call in calls):
            found[:] = tree.connections(urlsplit(gateway.url).port)

    load.run(gateway, watch)
    return sorted(found, reverse=True)
