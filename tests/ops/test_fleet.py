"""Several `sseproxy serve` processes with one ledger: two workers on SQLite, and two instances on Redis."""

import json
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.ops.samples import metric, stored
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import PATIENCE, made_up_key, wait_for
from tests.support.provider import HANG, Reply, answering, refusal
from tests.support.questions import FORMATS
from tests.support.serve import run_sseproxy

REQUESTS = 2000
AT_ONCE = int(os.environ.get("SSEPROXY_TEST_AT_ONCE", 100))  # 2000 needs `ulimit -n 8192`
WAVE = 8
ENDINGS = {"whole": "clean", "unterminated": "repaired", "cut": "failed", "refused": "failed", "left": "abandoned"}
TOKENS = sum(answers.TEXT.usage[:2])
KEYS = {
    "team": {"admin": True},
    "rate": {"requests_per_minute": 10},
    "tokens": {"tokens_per_day": 10 * TOKENS},
    "dollars": {"usd_per_month": 10 * TOKENS / 1000},
}


class Fleet:
    def __init__(self, serve, provider, location, folder):
        self.location, self._serve, self._folder = location, serve, folder
        self._instances = 2 if str(location).startswith("redis") else 1
        self._tables = {
            "server": {"ledger": str(location), "workers": 2 // self._instances, "max_streams": AT_ONCE + 100},
            "providers": {each: provider.table(each) for each in FORMATS},
            "models": {"either": ["openai/busy", "gemini/m"]},
            "prices": {"*": {"input": 1000, "output": 1000}},
            "keys": {name: {"key_env": name.upper(), **limits} for name, limits in KEYS.items()},
        }

    def start(self):
        self.gateways = [self._serve(self._tables, env={"TMPDIR": str(self._folder)}) for _ in range(self._instances)]
        return self

    def stop(self):
        for gateway in self.gateways:
            assert gateway.stop() == 0

    def ask(self, number, format="openai", model="openai/m", key="team", **fields):
        return ask(self.gateways[number % self._instances].url, format, model, key=made_up_key(key), **fields)

    def get(self, number, path):
        return send(f"{self.gateways[number % self._instances].url}{path}?key={made_up_key('team')}").body

    def metric(self, name, **labels):
        return sum(metric(self.get(each, "/metrics"), name, **labels) for each in range(self._instances))

    def workers_that_served(self):
        return sum('"requests"' in each.read_text() for each in self._folder.glob("sseproxy-workers-*/*.json"))

    def wave(self, key):
        """Makes a few requests at once, and returns their statuses when the ledger has them all."""

        def one(number):
            response = self.ask(number, key=key)
            response.read()
            return response.headers["x-sseproxy-request-id"], response.status

        with ThreadPoolExecutor(WAVE) as pool:
            statuses = dict(pool.map(one, range(WAVE)))
        wait_for(lambda: statuses.keys() <= {row.id for row in stored(self.location)}, "the rows of a wave")
        return Counter(statuses.values())


@pytest.fixture
def fleet(serve, provider, location, tmp_path):
    return Fleet(serve, provider, location, tmp_path).start()


@pytest.fixture
def machines(serve, provider, redis_server, tmp_path):
    return Fleet(serve, provider, redis_server.address, tmp_path).start()


def scripted(number):
    """A request's client, provider and mode, its reply, and the ending and tokens that its row must have."""
    choose = random.Random(number).choice
    kind = choose([*ENDINGS, "whole", "whole", "whole"])
    upstream = choose(["openai", "anthropic"] if kind == "unterminated" else FORMATS)
    usage = answers.Usage(1000 + number, 50 + number % 97, cached=number % 13, reasoning=number % 7)
    answer = replace(answers.TEXT, usage=usage._replace(reasoning=0) if upstream == "anthropic" else usage)
    frames = answers.stream(upstream, answer)
    before_the_end = (usage.input, 1, usage.cached, 0) if upstream == "anthropic" else (0, 0, 0, 0)
    reply, tokens = {
        "whole": (answering(answer), answer.usage),
        "unterminated": (Reply(*frames.unterminated), answer.usage),
        "cut": (Reply(*frames.cut), before_the_end),
        "refused": (refusal(upstream, 400), (0, 0, 0, 0)),
        "left": (Reply(*frames.cut, HANG), before_the_end),
    }[kind]
    stream = choose([True, False]) if kind in ("whole", "refused") else True
    return choose(FORMATS), upstream, stream, reply, (ENDINGS[kind], *tokens)


def test_under_load_every_request_and_token_counts_once_and_a_budget_holds(fleet, provider, tmp_path):
    all_open = threading.Event()

    def request(number):
        client, upstream, stream, reply, expected = scripted(number)

        def once_all_are_open(call):
            if len(provider.calls) >= AT_ONCE:
                all_open.set()
            all_open.wait(PATIENCE)
            return reply(call) if callable(reply) else reply

        provider.script(f"m{number}", once_all_are_open)
        response = fleet.ask(number, client, f"{upstream}/m{number}", stream=stream)
        if expected[0] == "abandoned":
            response.read_until(b"Hello")
            response.close()
        else:
            assert bool(response.read().error) == (expected[0] == "failed")
        return response.headers["x-sseproxy-request-id"], expected

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = pool.map(request, range(REQUESTS))
        all_open.wait(PATIENCE)
        budgeted = sum((fleet.wave("dollars") for _ in range(4)), Counter())
        expected = dict(results)

    # The overshoot: what was under way when the tenth request used up the budget.
    assert 10 <= budgeted[200] < 10 + WAVE
    assert budgeted[429] == 4 * WAVE - budgeted[200]

    sent_in, sent_out, cached, reasoning = (sum(each[kind] for each in expected.values()) for kind in range(1, 5))
    wait_for(lambda: fleet.metric("requests_total") >= REQUESTS + 4 * WAVE, "every worker's counts")
    wait_for(lambda: fleet.workers_that_served() == 2, "both workers")
    for _ in range(5):  # whichever worker answers
        assert fleet.metric("requests_total") == REQUESTS + 4 * WAVE
    assert fleet.metric("attempts_total") == len(provider.calls)
    assert fleet.metric("tokens_total", kind="input") == sent_in + budgeted[200] * answers.TEXT.usage.input
    assert fleet.metric("open_streams") == 0
    fleet.stop()

    rows = [row for row in stored(fleet.location) if row.key == "team"]
    assert len(rows) == REQUESTS
    assert {row.id: (row.ending, *row.tokens[:3], row.tokens[4]) for row in rows} == expected
    report = run_sseproxy("usage", "--ledger", fleet.location, "--by", "key", "--json", folder=tmp_path)
    dollars, team = json.loads(report.stdout)
    assert dollars["usd"] == pytest.approx(budgeted[200] * TOKENS / 1000)
    assert Counter(each[0] for each in expected.values()).items() <= team.items()
    assert [team[f"{kind}_tokens"] for kind in ("input", "output", "cached", "reasoning")] == [
        sent_in,
        sent_out,
        cached,
        reasoning,
    ]


def test_limits_hold_across_processes_and_a_restart_and_refuse_in_each_format(fleet, provider):
    admitted = Counter()

    def both_workers_served():
        admitted.update({key: fleet.wave(key)[200] for key in ("rate", "tokens", "dollars")})
        return min(admitted.values()) >= 10 and fleet.workers_that_served() == 2

    wait_for(both_workers_served)
    assert admitted["rate"] == 10
    assert max(admitted.values()) < 10 + WAVE
    fleet.stop()
    fleet.start()
    for key, longest_wait in ("rate", 60), ("tokens", 86400), ("dollars", 31 * 86400):
        for number, format in enumerate(FORMATS):
            response = fleet.ask(number, format, key=key, stream=True)
            assert response.status == 429
            assert 0 < int(response.headers["retry-after"]) <= longest_wait
            assert next(iter(KEYS[key])) in response.read().error
    assert len(provider.calls) == admitted.total()


def test_parallel_requests_cannot_all_pass_a_budget_on_any_process(fleet, provider):
    others_are_refused = threading.Event()
    provider.script("m", Reply(*answers.stream("openai").cut, others_are_refused))

    def status(number):
        response = fleet.ask(number, key="tokens", stream=True, max_tokens=5 * TOKENS)
        return response.status, response

    with ThreadPoolExecutor(40) as pool:
        results = list(pool.map(status, range(40)))
    others_are_refused.set()
    for _, response in results:
        response.read()
    assert Counter(each for each, _ in results) == {200: 2, 429: 38}
    assert len(provider.calls) == 2


def test_one_machine_spares_the_other_a_target_that_is_cooling(machines, provider, redis_server):
    provider.script("busy", refusal("openai", 429, headers={"retry-after": "600"}))
    assert machines.ask(0, model="either").read().text
    with redis_server.client() as server:
        wait_for(lambda: server.exists("sseproxy:cooldowns"), "the cool-down in Redis")
    for _ in range(2):  # each machine reads the cool-downs between two of its writes
        machines.wave("team")
    assert machines.ask(1, model="either").read().text
    assert [call.model for call in provider.calls].count("busy") == 1


def test_while_redis_is_down_each_machine_serves_and_limits_alone(machines, redis_server):
    assert machines.wave("rate") == {200: WAVE}
    redis_server.stop()
    responses = [machines.ask(number, key="rate", stream=True) for number in range(30)]
    whole = [each for each in responses if each.read().text == answers.TEXT.text]
    assert len(whole) == 2 * 10 - WAVE
    wait_for(lambda: machines.metric("ledger_waiting_rows") == 30)
    assert machines.metric("ledger_failing_workers") == 2
    assert b"The ledger is failing" in machines.get(0, "/")

    redis_server.start()
    for gateway in machines.gateways:
        gateway.wait_for_log("The ledger works again")
    machines.stop()
    ids = [row.id for row in stored(machines.location)[WAVE:]]
    assert sorted(ids) == sorted(each.headers["x-sseproxy-request-id"] for each in responses)
