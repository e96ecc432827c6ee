"""Mixed requests through `sseproxy serve`, while the provider fails and clients leave at random.

SSEPROXY_TEST_SOAK=50000 pytest -s tests/server/test_soak.py    # a long run, with its figures
SSEPROXY_TEST_SEED=2 pytest tests/server/test_soak.py           # other faults
"""

import json
import os
import re
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from http.client import HTTPConnection
from io import StringIO

from tests.support import reader
from tests.support.chaos import KEEPALIVE, PLACES, TIMEOUT, WHOLE, ChaosProvider, Plan
from tests.support.client import ask
from tests.support.environment import PATIENCE, wait_for
from tests.support.process import holdings, needs_proc
from tests.support.questions import question, route
from tests.support.serve import Served

REQUESTS = int(os.environ.get("SSEPROXY_TEST_SOAK", "500"))
SEED = int(os.environ.get("SSEPROXY_TEST_SEED", "1"))
ROUNDS = 5 if REQUESTS > 5000 else 2  # the first is the warm-up
CLIENTS, MAX_STREAMS, THREADS_AT_REST = 32, 128, 6
SERVER = {"max_streams": MAX_STREAMS, "keepalive": KEEPALIVE, "first_output_timeout": TIMEOUT, "idle_timeout": TIMEOUT}
# glibc lets each thread keep up to 240 KB of freed blocks. That fills slowly, and would hide a leak.
ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
RECORD = re.compile(r" id=(\w+) status=(\d+) ending=(\w+) .*? model=(\S+)")


@needs_proc
def test_every_request_ends_once_and_nothing_leaks():
    plans = [Plan.numbered(SEED, number) for number in range(REQUESTS)]
    seen, levels = {}, []
    with (
        ChaosProvider() as provider,
        redirect_stdout(StringIO()),
        Served(provider.tables() | {"server": SERVER}, env=ALLOCATOR) as gateway,
    ):
        for round in range(ROUNDS):
            shares = [plans[round::ROUNDS][client::CLIENTS] for client in range(CLIENTS)]
            with ThreadPoolExecutor(CLIENTS) as clients:
                for outcomes in clients.map(run_client, [gateway.port] * CLIENTS, shares):
                    seen |= outcomes
            levels.append(at_rest(gateway, provider, len(seen) + round, levels[0] if levels else None))
        assert gateway.stop() == 0
        log = gateway.log
        with closing(sqlite3.connect(gateway.folder / "sseproxy.db")) as ledger:
            rows = Counter(model for [model] in ledger.execute("SELECT model FROM requests"))

    assert [line for line in log.splitlines()[2:] if not RECORD.search(line)] == []
    records = [record for record in RECORD.findall(log) if record[3] in seen]
    assert Counter(model for *_, model in records) == Counter(seen.keys())
    assert {model: rows[model] for model in seen} == Counter(seen.keys())
    for id, status, ending, model in records:
        if seen[model]:
            assert (id, int(status), ending.replace("repaired", "clean")) == seen[model], model
    endings = Counter(ending for _, _, ending, _ in records)
    print(f"\n{dict(endings)}; {list(seen.values()).count(None)} clients left", *levels, sep="\n")
    assert len(endings) == 4
    assert levels[-1].megabytes < levels[0].megabytes * 1.15


def run_client(port, plans):
    """One connection serves many requests, so that bytes left over from one would show in the next."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        return {plan.model: request(connection, plan) for plan in plans}


def request(connection, plan):
    """What the request's record must say, or None if the client left."""
    stream, began = plan.mode != "json", time.monotonic()
    path = route(plan.client, plan.model, stream=stream, array=plan.mode == "array")
    connection.request("POST", path, json.dumps(question(plan.client, plan.model, stream=stream)).encode())
    if plan.leaves_after is not None:
        time.sleep(plan.leaves_after)
        return connection.close()
    response = connection.getresponse()
    body = response.read()
    try:
        result = reader.read(plan.client, body, response.headers["content-type"])  # insists on exactly one ending
        if result.error:
            assert any(plan.answer(place).text.startswith(result.text) for place in PLACES)
            assert not plan.must_succeed or time.monotonic() - began > TIMEOUT  # a busy machine can cause a time-out
        else:
            assert result.text in [plan.answer(place).text for place in PLACES if plan.faults[place] in WHOLE]
    except Exception as error:
        error.add_note(f"{plan}\n{body!r}")
        raise
    return response.headers["x-sseproxy-request-id"], response.status, "failed" if result.error else "clean"


def at_rest(gateway, provider, records, level):
    """How many idle connections are kept depends on chance. This leaves exactly one."""
    wait_for(lambda: gateway.log.count(" ending=") >= records, "every record")
    provider.close_connections()
    wait_for(lambda: not provider.connections, "the provider's connections to close")
    time.sleep(0.2)  # the gateway looks for closed connections when it opens one, but not too often
    assert ask(gateway.url, "openai", "openai/rest").body
    if level:
        wait_for(lambda: all(map(int.__le__, holdings(gateway)[:2], level[:2])), f"a return to {level}")
    else:
        wait_for(lambda: holdings(gateway).threads <= THREADS_AT_REST, "idle threads to end")
    return holdings(gateway)
