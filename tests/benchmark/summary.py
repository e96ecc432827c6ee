"""sseproxy's main figures as shares of the plain loop's."""

from tests.benchmark import cpu, delay, features
from tests.benchmark.report import FAILED, Table, attempt


def run(rig):
    with rig.sseproxy() as sseproxy, rig.plain() as plain:
        # Memory comes first, while the processes are fresh.
        held = [attempt(each.name, delay.memory, rig, each, cells=3) for each in (plain, sseproxy)]
        rows = [
            row(name, *(each[at] for each in held)) for name, at in (("Idle, MB", 0), ("With 500 open streams, MB", 2))
        ]
        for name, work in cpu.loads(rig, "openai", "openai").items():
            rows.append([f"{name}, µs", *features.compared(rig, plain, sseproxy, work)])
    note = "Memory and CPU for `openai` passthrough. The sections cpu and delay have the other formats."
    yield Table("Against the plain loop", note, ["Figure", "Plain loop", "sseproxy", "Ratio"], rows)


def row(name, plain, ours):
    return [name, plain, ours, FAILED if FAILED in (plain, ours) else f"{ours / plain:.2f}"]
