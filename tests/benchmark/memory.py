"""The memory that one large request takes, by what its JSON holds."""

import json
from contextlib import nullcontext

from tests.benchmark.job import TURN, Failed
from tests.benchmark.processes import Tree
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import MODEL, scaled
from tests.benchmark.script import MARK, Script
from tests.support.client import send
from tests.support.questions import route

# Each shape's usual size, and the texts of its messages at a size.
SHAPES = {
    "An agent's history": (10_000, lambda n: [TURN.removeprefix(MARK)] * n),
    "One text": (20_000_000, lambda n: ["x" * n]),
    "One text with an emoji": (20_000_000, lambda n: ["x" * n + "😀"]),
    "The same, and half a surrogate pair": (20_000_000, lambda n: ["x" * n + "😀\ud83d"]),
    "Messages of one letter, at the limit": (199_000, lambda n: ["x"] * n),
    "The same, too few to be weighed": (15_000, lambda n: ["x"] * n),
}


def run(rig):
    # Memory that one request has freed would hide the next one's, except where only the answers matter.
    with rig.sseproxy() if rig.scale.work < 0.01 else nullcontext() as shared:
        rows = [row(rig, shared, name, texts(scaled(size, rig.scale.work))) for name, (size, texts) in SHAPES.items()]
    note = "Megabytes: an `openai` request, and the growth of a fresh worker's peak resident size for it."
    yield Table("Memory for one request", note, ["Request", "Body", "Passed through", "Translated"], rows)


def row(rig, shared, name, texts):
    turns = enumerate([Script().prompt, *texts])
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in turns]
    questions = [{"model": MODEL.format(format=each), "messages": messages} for each in ("openai", "anthropic")]
    bodies = [json.dumps(question, separators=(",", ":")).encode() for question in questions]
    return [name, len(bodies[0]) / 1e6, *(attempt(name, added, rig, shared, body) for body in bodies)]


def added(rig, shared, body):
    def ask():
        if (response := send(gateway.url + route("openai"), body)).status != 200 or not response.json["choices"]:
            raise Failed(f"status {response.status}")

    with nullcontext(shared) if shared else rig.sseproxy() as gateway:
        return Tree(gateway.pid).peak_added(ask)
