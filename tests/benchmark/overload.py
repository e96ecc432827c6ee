"""What one worker with the default settings does with more busy streams than it can carry."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from tests.benchmark.job import Failed, Job
from tests.benchmark.load import Load, delays, percentile
from tests.benchmark.report import FAILED, Table
from tests.benchmark.rig import scaled
from tests.benchmark.script import Script
from tests.support.client import send

RATE = 50  # events a second on each stream
GRACE = 8  # seconds that a stream may run over before it is given up
COUNTS = ["Whole", "Refused", "Late", "Broken", "Events a second"]
OUTCOME = [*COUNTS, "Delay, p50", "Delay, p99", "First output, p99", "Slowest refusal", "Slowest /healthz"]
TRIALS = [(500, 2), (1000, 2), (1000, 10)]  # streams, and the seconds over which they arrive


def run(rig):
    with rig.sseproxy() as sseproxy:
        trials = [(rig.direct, *TRIALS[0]), *((sseproxy, *trial) for trial in TRIALS)]
        loads = [(gateway, paced(rig, streams, ramp)) for gateway, streams, ramp in trials]
        rows = [[gateway.name, load.lanes, load.ramp, *outcome(rig, load, gateway)] for gateway, load in loads]
    note = (
        f"Streams of {RATE} events a second. Refused is a 429 or 503 with `Retry-After`. Late is still waiting or "
        f"streaming {GRACE} s after the last was due to end. Events a second are the most delivered in one second. "
        "Times are in ms. The targets are 250 for the delay at p99, and 1,000 for a refusal and for `/healthz`. "
        "The direct row shows what the load generator and the provider manage alone."
    )
    yield Table("Overload", note, ["Gateway", "Streams", "Arriving over, s", *OUTCOME], rows)


def paced(rig, streams, ramp=2, seconds=5):
    ramp, seconds = ramp * rig.scale.length, seconds * rig.scale.length
    job = Job(script=Script(scaled(RATE, seconds), gap=1 / RATE, stamped=True))
    return Load(job, scaled(streams, rig.scale.streams), ramp=ramp, patience=ramp + seconds + GRACE)


def outcome(rig, load, gateway):
    rig.rest(gateway)
    done = Event()
    with ThreadPoolExecutor(1) as pool:
        health = pool.submit(slowest_healthz, gateway, done) if gateway.name == "sseproxy" else None
        try:
            calls = load.send(gateway)
        finally:
            done.set()
    whole = sum(is_whole(load.job, call) for call in calls)
    refused = [call for call in calls if call.ended and call.status in (429, 503) and "retry-after" in call.headers]
    late = sum(not call.ended and not call.closed for call in calls)
    by_second = Counter(int(arrived) for call in calls for _, arrived in call.events)
    first_outputs = [call.events[0][1] - call.started for call in calls if call.events]
    waits = delays(calls)
    return [
        *(whole, len(refused), late, load.lanes - whole - len(refused) - late, max(by_second.values(), default=0)),
        *(percentile(waits, 50), percentile(waits, 99), percentile(first_outputs, 99)),
        max(((call.ended - call.started) * 1000 for call in refused), default=None),
        health and health.result(),
    ]


def slowest_healthz(gateway, done):
    """In ms, each time on a new connection."""
    slowest = 0
    while True:
        began = time.monotonic()
        if send(gateway.url + "/healthz").json != {"status": "ok"}:
            return FAILED
        slowest = max(slowest, time.monotonic() - began)
        if done.wait(0.1):
            return slowest * 1000


def is_whole(job, call):
    try:
        job.verify([call])
    except Failed:
        return False
    return True
