"""The gateway as a library: how soon a first call is answered, and the CPU of a call beside one over HTTP."""

import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import requests

import sseproxy
from tests.benchmark.job import Failed
from tests.benchmark.processes import Tree
from tests.benchmark.report import Table, attempt
from tests.benchmark.rig import MODEL, scaled
from tests.benchmark.script import Script
from tests.support.questions import question, route
from tests.support.serve import run_python

CALLS, STARTS, ROUNDS = 500, 7, 3
SCRIPT = Script()
FIRST_CALL = """
import json, sys, time
began, cpu = time.perf_counter(), time.process_time()
import sseproxy
text = sseproxy.Gateway(sseproxy.Config.from_dict(json.loads(sys.argv[1]))).call(json.loads(sys.argv[2])).text
print(json.dumps([time.perf_counter() - began, time.process_time() - cpu, text]))
"""


def run(rig):
    providers = {"p": {"format": "openai", "base_url": f"{rig.direct.url}/v1"}}
    with tempfile.TemporaryDirectory(prefix="sseproxy-") as folder:
        vendors = {"Without list prices": providers, "With list prices": {"p": providers["p"] | {"pricing": "openai"}}}
        rows = [[name, *attempt(name, first_call, rig, each, folder, cells=2)] for name, each in vendors.items()]
        note = (
            "Milliseconds for `import sseproxy`, a gateway and its first answer, in a new process. The target is 500."
        )
        yield Table("A first call", note, ["Provider", "Time", "CPU"], rows)

        config = sseproxy.Config.from_dict({"providers": providers, "server": {"ledger": str(Path(folder, "l.db"))}})
        with rig.sseproxy() as served, closing(sseproxy.Gateway(config)) as gateway:
            modes = {"JSON": False, f"Stream of {SCRIPT.events} events": True}
            rows = [[name, *attempt(name, cpu, rig, gateway, served, each, cells=3)] for name, each in modes.items()]
    note = "Microseconds of CPU for a call and its text, with the ledger on. Over HTTP the caller uses requests."
    yield Table("A call in process", note, ["Answer", "In process", "Over HTTP", "Of that, `serve`"], rows)


def body(stream):
    return question("openai", MODEL.format(format="openai"), prompt=SCRIPT.prompt, stream=stream)


def check(text):
    if text != SCRIPT.answer.text:
        raise Failed(f"the answer is not what the provider sent: {text[-200:]}")


def first_call(rig, providers, folder):
    found = []
    for _ in range(1 + scaled(STARTS, rig.scale.length)):
        done = run_python("-c", FIRST_CALL, json.dumps({"providers": providers}), json.dumps(body(True)), folder=folder)
        if done.returncode:
            raise Failed(done.stderr[-200:])
        *seconds, text = json.loads(done.stdout)
        check(text)
        found.append(seconds)
    return [statistics.median(column) * 1000 for column in zip(*found[1:], strict=True)]  # the first one compiles


def cpu(rig, gateway, served, stream):
    calls, tree, asked = scaled(CALLS, rig.scale.work), Tree(served.pid), body(stream)

    def over_http():
        response = session.post(served.url + route("openai"), json=asked, stream=stream)
        if not stream:
            return response.json()["choices"][0]["message"]["content"]
        events = (json.loads(line[6:]) for line in response.iter_lines(None) if line.startswith(b"data: {"))
        return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])

    def measured(ask):
        """This process's CPU for each call, and that of `serve`."""
        own, others = time.process_time(), tree.cpu()
        for _ in range(calls):
            check(ask())
        time.sleep(rig.scale.settle)
        return (time.process_time() - own) / calls * 1e6, (tree.cpu() - others) / calls * 1e6

    rounds = []
    with requests.Session() as session:
        session.trust_env = False
        for _ in range(ROUNDS):
            in_process, _ = measured(lambda: gateway.call(asked).text)
            caller, server = measured(over_http)
            rounds.append((in_process, caller + server, server))
    return [statistics.median(column) for column in zip(*rounds, strict=True)]
