"""CPU per request and per event, for each pair of formats."""

from tests.benchmark.job import Job
from tests.benchmark.load import Load
from tests.benchmark.report import FAILED, Table, attempt
from tests.benchmark.rig import PLAIN, scaled
from tests.benchmark.script import Script
from tests.support.questions import FORMATS

TITLE = "CPU"
WORK = ["Small JSON request", "400 KB request", "Paced event", "Event in a burst"]
COLUMNS = ["Client", "Provider", "Gateway", *WORK]
SAME = [(format, format) for format in FORMATS]
TRANSLATED = [(client, provider) for client in FORMATS for provider in FORMATS if client != provider]


def run(rig):
    note = (
        "Microseconds of CPU in all of the gateway's processes. Paced events come 50 a second on each of 20 streams. "
        "A burst is a whole stream in one write. An event's figure includes its share of the request."
    )
    yield Table(TITLE, note, COLUMNS, rows(rig, SAME + TRANSLATED, tls=False))
    note = "The same, over connections to the provider that are kept open."
    yield Table("CPU with TLS to the provider", note, COLUMNS, rows(rig, SAME, tls=True))


def rows(rig, pairs, tls):
    with rig.gateways(tls) as gateways:
        return [
            [client, provider, gateway.name, *figures(rig, gateway, client, provider)]
            for client, provider in pairs
            for gateway in gateways
            if gateway.pid and (client == provider or gateway.name != PLAIN)
        ]


def figures(rig, gateway, client, provider):
    what = f"{gateway.name}, {client} from {provider},"
    if attempt(what, warm, rig, gateway, client, provider) == FAILED:
        return [FAILED] * len(WORK)
    return [attempt(what, per_unit, rig, gateway, *work) for work in loads(rig, client, provider).values()]


def warm(rig, gateway, client, provider):
    """Opens the connections and starts the threads that the paced streams will use."""
    Load(Job(client, provider, Script(2, gap=0.05 * rig.scale.length)), scaled(20, rig.scale.streams)).run(gateway)
    rig.rest(gateway)


def loads(rig, client, provider):
    """Each kind of work: its load, and how many requests or events that is."""
    work, length, lanes = rig.scale.work, rig.scale.length, scaled(20, rig.scale.streams)
    small = Load(Job(client, provider, stream=False), repeats=scaled(400, work))
    large = Load(Job(client, provider, turns=200), repeats=scaled(40, work))
    paced = Load(Job(client, provider, Script(scaled(120, length), gap=0.02)), lanes, ramp=0.1 * length)
    burst = Load(Job(client, provider, Script(scaled(2000, length))), repeats=scaled(8, work))
    requests = [(load, load.repeats) for load in (small, large)]
    events = [(load, load.lanes * load.repeats * load.job.script.events) for load in (paced, burst)]
    return dict(zip(WORK, requests + events, strict=True))


def per_unit(rig, gateway, load, units):
    return rig.cpu(gateway, load) * 1e6 / units
