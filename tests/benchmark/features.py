"""What a feature costs while it has nothing to do, against a gateway that has it off."""

import statistics

from tests.benchmark import cpu
from tests.benchmark.job import Job
from tests.benchmark.load import Load
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import MODEL, scaled
from tests.support.environment import made_up_key
from tests.support.questions import key_headers

ROUNDS = 3  # taken in turns, since a machine's speed drifts
KEYS, TARGETS = 1000, 80
LIMITS = {"requests_per_minute": 10**6, "tokens_per_day": 10**9, "usd_per_day": 10**6, "usd_per_month": 10**6}
FIGURES = ["Without", "With", "Ratio", "Target"]


def on_cut(rig):
    with rig.sseproxy() as off, rig.sseproxy(on_cut="continue") as on:
        rows = [
            [client, "openai", *compared(rig, off, on, cpu.loads(rig, client, "openai")["Paced event"]), "1.15"]
            for client in ("openai", "anthropic")
        ]
    note = 'Microseconds of CPU for a paced event, with `on_cut = "continue"` and no cut.'
    yield Table("Ready to continue", note, ["Client", "Provider", *FIGURES], rows)


def keys(rig):
    key_count, name = scaled(KEYS, rig.scale.streams), MODEL.format(format="openai")
    table = {"format": "openai", "base_url": rig.direct.url + "/v1", "api_key_env": "KEY"}
    tables = {
        "providers": {f"p{n}": table for n in range(TARGETS)},
        "models": {name: [f"p{n}/m" for n in range(TARGETS)]},
        "prices": {f"p{n}/m": {"input": 1, "output": 2} for n in range(TARGETS)},
        "keys": {f"k{n}": {"key_env": f"CLIENT_{n}", "models": [name], **LIMITS} for n in range(key_count)},
    }
    headers = key_headers("openai", made_up_key(f"CLIENT_{key_count - 1}"))
    load = Load(Job(stream=False), repeats=scaled(400, rig.scale.work))
    with rig.sseproxy() as few, rig.sseproxy(tables=tables, headers=headers) as many:
        rows = [[key_count, TARGETS, *compared(rig, few, many, (load, load.repeats)), "1.3"]]
    note = (
        "Microseconds of CPU for a small JSON request. Without is no keys and one target. "
        "With is keys that all have every limit, and a model with that many priced targets."
    )
    yield Table("Many keys and targets", note, ["Keys", "Targets", *FIGURES], rows)


def compared(rig, without, with_it, work):
    def figures():
        for gateway in (without, with_it):
            cpu.warm(rig, gateway, work[0].job.client, work[0].job.provider)
        turns = [[cpu.per_unit(rig, each, *work) for each in (without, with_it)] for _ in range(rounds)]
        before, after = map(statistics.median, zip(*turns, strict=True))
        return [before, after, f"{after / before:.2f}"]

    rounds = ROUNDS if rig.scale.length == 1 else 1
    return attempt("a comparison", figures, cells=3)
