"""What the ledger and the limits cost: `python -m tests.ops.benchmark [keys|rows|upgrade] [--rows N] [--redis]`."""

import argparse
import http.client
import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path

import redis
from msgspec.json import encode
from msgspec.structs import astuple

from sseproxy.core.record import Attempt
from sseproxy.storage.ledger.interface import index_update
from sseproxy.storage.ledger.store import Filter, find, open_ledger, search
from tests.benchmark.processes import Tree
from tests.ops.conftest import RedisServer
from tests.ops.samples import row
from tests.ops.test_upgrade import restore
from tests.support.environment import made_up_key
from tests.support.provider import Provider
from tests.support.serve import Served

KEYS, TARGETS, TURN, BATCH = 1000, 80, 50, 5000
LIMITS = {"requests_per_minute": 10**6, "tokens_per_day": 10**12, "usd_per_day": 1e6, "usd_per_month": 1e6}
DAYS_AGO = {days: time.strftime("%Y-%m-%d", time.gmtime(time.time() - days * 86400)) for days in (15, 20, 30)}
PAGES = [
    "/",
    "/keys",
    "/keys/key0",
    "/requests",
    "/requests?open=true",
    "/requests?id=ticket-7",
    "/requests?key_name=key0&provider=p1",
    f"/requests?since={DAYS_AGO[20]}&until={DAYS_AGO[15]}",
    "/spend",
    *(f"/spend?by={by}&since={DAYS_AGO[30]}" for by in ("key", "team", "user", "model", "provider", "tag:project")),
    f"/spend.csv?by=key&since={DAYS_AGO[30]}",
    "/admin/keys",
]
QUESTION = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Hello"}]})


def month_of_rows(count):
    """In batches: requests from 1,000 keys, 20 teams and 500 users to 80 providers, each with a tag and three ids."""
    step, now = 30 * 86400 / count, time.time()

    def numbered(n):
        attempt = Attempt(
            provider=f"p{(n // KEYS * 2 + n % 2) % TARGETS}", model="m", ending="clean", request_id=f"vendor-{n}"
        )
        names = {"user": f"user{n % 500}", "tags": {"project": f"project{n % 5}"}, "caller_request_id": f"ticket-{n}"}
        return row(
            key=f"key{n % KEYS}", team=f"team{n % 20}", started_at=now - (count - n) * step, attempts=[attempt], **names
        )

    for first in range(0, count, BATCH):
        yield [numbered(n) for n in range(first, first + BATCH)]


@contextmanager
def gateway(location, keys, targets=1):
    """`sseproxy serve`, and a function that makes a request of it."""
    with Provider() as provider, ExitStack() as stack:
        tables = {
            "server": {"ledger": str(location)},
            "providers": {f"p{n}": provider.table("openai") for n in range(targets)},
            "models": {"any": {"targets": [f"p{n}/m" for n in range(targets)], "weights": [1] * targets}},
            "prices": {"*": {"input": 1, "output": 1}},
            "keys": {f"key{n}": {"key_env": f"KEY{n}", "admin": True, **LIMITS} for n in range(keys)},
        }
        served = Served(tables).__enter__()
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", served.port)))

        def call(number=0, path=None):
            headers = {"authorization": f"Bearer {made_up_key(f'KEY{number % (keys or 1)}')}"}
            connection.request(*(("GET", path, None) if path else ("POST", "/v1/chat/completions", QUESTION)), headers)
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (200, True)

        try:
            yield served, call
        finally:
            served.stop()
            with redirect_stdout(None):  # it prints its log
                served.__exit__()


def cpu_per_request(location, setups):
    """Of fresh gateways, since one process may be slower than the next. They take turns, since the machine may too."""
    with ExitStack() as stack:
        gateways = [stack.enter_context(gateway(location(), *setup)) for setup in setups]

        def work(requests):
            for first in range(0, requests, TURN):
                for _, call in gateways:
                    for number in range(first, first + TURN):
                        call(number)
            time.sleep(2.5)  # for the last rows and their index
            return [Tree(served.process.pid).cpu() for served, _ in gateways]

        warm = work(TURN)
        return [(after - before) / KEYS for before, after in zip(warm, work(KEYS), strict=True)]


def keys(location, options):
    setups = {"no keys, 1 target": (0, 1), f"{KEYS:,} keys, 1 target": (KEYS, 1)}
    setups[f"{KEYS:,} keys, {TARGETS} targets"] = (KEYS, TARGETS)
    rounds = [cpu_per_request(location, setups.values()) for _ in range(options.rounds)]
    medians = dict(zip(setups, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print("CPU per request, for keys that have all four limits")
    for name, cost in medians.items():
        print(f"  {name:<38}{cost * 1e6:6.0f} µs  {cost / next(iter(medians.values())):.2f} times")


def rows(location, options):
    place = location()
    with closing(open_ledger(place)) as ledger:
        for batch in month_of_rows(options.rows):
            ledger.append(batch)
            after = ledger.indexed_to()
            ledger.index(index_update(after, ledger.entries(2 * BATCH, after, oldest_first=True)))
        print(f"{options.rows:,} rows")
        report("finding a row by its id", lambda: find(ledger, "vendor-7")[0])
        report("two common filters that never meet", lambda: search(ledger, Filter(key="key0", provider="p1"), 25))
    print(f"  {'size per row':<52}{size_of(place) / options.rows:6.0f} bytes")
    for words in "--version", "show ticket-7", "usage --by day", "usage --by model", "usage --by tag:project":
        where = [] if words == "--version" else ["--ledger", str(place)]
        command = [sys.executable, "-m", "sseproxy", *words.split(), *where]
        report(f"sseproxy {words}", lambda command=command: subprocess.run(command, check=True, capture_output=True))
    with gateway(place, KEYS, TARGETS) as (_, call):
        for path in PAGES:
            report(f"GET {path}", lambda path=path: call(path=path))


def upgrade(location, options):
    """Requests go on, for a key with limits, while the rows of a ledger of format 1 are indexed."""
    place = location()
    restore(place, 1)
    for batch in month_of_rows(options.rows):
        write_in_format_1(place, [(each.started_at, encode(astuple(each)[:26]).decode()) for each in batch])
    started, waits = time.monotonic(), []
    with gateway(place, 1) as (_, call), closing(open_ledger(place, create=False)) as ledger:
        ready, last = time.monotonic() - started, ledger.entries(1)[0][0]
        while ledger.indexed_to() < last:
            waits.append(seconds(call))
            time.sleep(0.05)
    print(f"Upgrading {options.rows:,} rows")
    print(f"  serving after {ready:.1f} s, and indexed after {time.monotonic() - started:.0f} s")
    print(f"  {len(waits)} requests meanwhile: median {statistics.median(waits):.3f} s, slowest {max(waits):.3f} s")


def write_in_format_1(place, entries):
    if isinstance(place, Path):
        with closing(sqlite3.connect(place)) as db, db:
            db.executemany("INSERT INTO entries VALUES (?, ?)", entries)
        return
    with redis.Redis.from_url(place.url) as server, server.pipeline(transaction=False) as writes:
        for _, text in entries:
            writes.xadd("sseproxy:requests", {"row": text})
        writes.execute()


def size_of(place):
    if isinstance(place, Path):
        return place.stat().st_size
    with redis.Redis.from_url(place.url) as server:
        return server.info("memory")["used_memory"]


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def report(what, action):
    print(f"  {what:<52}{min(seconds(action) for _ in range(3)) * 1e3:6.0f} ms")


def main():
    parts = {each.__name__: each for each in (keys, rows, upgrade)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--redis", action="store_true", help="use a redis-server that this starts")
    options = parser.parse_args()
    for name in [options.part] if options.part else parts:
        with ExitStack() as stack:
            parts[name](lambda stack=stack: new_ledger(stack, options.redis), options)


def new_ledger(stack, in_redis):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    if not in_redis:
        return Path(folder, "ledger.db")
    server = RedisServer("redis-server", folder)
    server.start()
    stack.callback(server.process.wait)
    stack.callback(server.process.kill)
    return server.address


if __name__ == "__main__":
    main()
