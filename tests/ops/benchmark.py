"""What recording costs as the ledger grows: `python -m tests.ops.benchmark [URL of an empty Redis]`."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sseproxy.ops.ledger.interface import RedisAddress, ledger_at
from tests.ops.samples import operations, record, row, stored

PER_SECOND = 500
LIMITS = {"requests_per_minute": 10**6, "tokens_per_day": 10**12, "usd_per_month": 1e6}


def fill(location, rows):
    """A year of requests from 20 keys to 10 models."""
    step, now = 365 * 86400 / rows, time.time()
    with closing(ledger_at(location)) as ledger:
        for first in range(0, rows, 5000):
            ledger.append(
                [
                    row(f"model{n // 20 % 10}", key=f"key{n % 20}", started_at=now - (rows - n) * step)
                    for n in range(first, first + 5000)
                ]
            )


def cpu_per_request(location, limits):
    """Of all threads, at a steady rate."""
    records = [record() for _ in range(4 * PER_SECOND)]
    with closing(operations(location, **limits)) as ops:
        ops.record(record())
        ops.metrics()
        time.sleep(0.5)
        started = time.process_time()
        for number, each in enumerate(records):
            ops.admit("team")
            ops.add_streams(1)
            ops.add_streams(-1)
            ops.record(each)
            if number % 50 == 49:
                time.sleep(50 / PER_SECOND)
        time.sleep(0.3)
        return (time.process_time() - started) / len(records)


def seconds(action):
    def once():
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return min(once() for _ in range(3))


def main(redis_url=None):
    os.environ["TEAM_KEY"] = "made-up-team-key"
    if redis_url:
        location = RedisAddress(redis_url, None)
        assert not stored(location, 1), "this fills the database with made-up rows, so it must be empty"
        report(location, 1_000_000)
        return
    for rows in 100_000, 1_000_000:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "ledger.db")
            report(path, rows)
            print(f"  size per row                     {path.stat().st_size / rows:5.0f} bytes")


def report(location, rows):
    fill(location, rows)
    print(f"{rows:,} rows")
    print(f"  CPU per request                  {cpu_per_request(location, {}) * 1e6:5.0f} µs")
    print(f"  with all three limits            {cpu_per_request(location, LIMITS) * 1e6:5.0f} µs")
    for by in "day", "model":
        command = [sys.executable, "-m", "sseproxy", "usage", "--ledger", str(location), "--by", by]
        took = seconds(lambda command=command: subprocess.run(command, check=True, capture_output=True))
        print(f"  sseproxy usage --by {by:<12} {took * 1e3:5.0f} ms")
    with closing(operations(location)) as ops:
        print(f"  status page                      {seconds(lambda: ops.page('')) * 1e3:5.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
