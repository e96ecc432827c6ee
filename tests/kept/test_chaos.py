"""Clients drop and rejoin, providers cut, and workers are killed, paused and stopped, all by seeded dice.

SSEPROXY_TEST_ANSWERS sets the number of answers for each store, and SSEPROXY_TEST_SEED the seed. `-s` shows the counts.
"""

import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException

from tests.engine.resume.model import rest_of
from tests.kept.conftest import get, post
from tests.support import answers, reader
from tests.support.process import needs_proc, workers
from tests.support.provider import DROP, RESET, Reply
from tests.support.questions import FORMATS

ANSWERS = int(os.environ.get("SSEPROXY_TEST_ANSWERS", 80))
SEED = os.environ.get("SSEPROXY_TEST_SEED", "1")
CLIENTS = 20
GIVE_UP_SECONDS = 90  # a busy machine's workers refuse quickly, so a count of tries would soon be used up
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
STORE_FAILED = "Answers cannot be kept"  # a worker that is paused may hold the file's lock
SENT_ELSEWHERE = b"Ask for the answer again"


def answer_of(number):
    return answers.Answer((*(f"w{number}x{word} " for word in range(12)), "The end."))


def _signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


class Chaos:
    def __init__(self, provider, gateways):
        self.counts, self.is_over, self.timers = Counter(), threading.Event(), []
        self._gateways, self._lock, self._calls = gateways, threading.Lock(), Counter()
        for format in FORMATS:
            provider.script(format, self._reply)

    def count(self, name):
        with self._lock:
            self.counts[name] += 1

    def disturb_workers(self):
        """It begins with one of each signal, so that a short run has them all."""
        dice = random.Random(f"{SEED} workers")
        signals = dice.sample(SIGNALS, len(SIGNALS))
        while not self.is_over.wait(0.4 if signals else dice.uniform(0.5, 6)):
            if pids := workers(dice.choice(self._gateways)):
                pid, number = dice.choice(pids), signals.pop() if signals else dice.choice(SIGNALS)
                self.count(number.name)
                _signal(pid, number)
                if number == signal.SIGSTOP:
                    pause = dice.choice([1, 3, 7])  # the last outlasts a lease
                    self.timers.append(threading.Timer(pause, _signal, [pid, signal.SIGCONT]))
                    self.timers[-1].start()

    def client(self, number):
        """Returns what is wrong with the answer that the client ends with, if anything."""
        dice = random.Random(f"{SEED} client {number}")
        format, name, seen = dice.choice(FORMATS), f"answer-{number}", b""
        upstream = dice.choice(FORMATS)
        request = {"format": format, "model": f"p{upstream}/{upstream}", "prompt": f"Number {number}."}
        is_event_source, is_accepted, is_over = dice.random() < 0.5, False, False
        give_up_at, refusal = time.monotonic() + GIVE_UP_SECONDS, None
        while time.monotonic() < give_up_at:
            gateway, headers = dice.choice(self._gateways), {"idempotency-key": name}
            try:
                if is_event_source and not is_accepted:
                    with closing(post(gateway, headers=headers | {"prefer": "respond-async"}, **request)) as response:
                        is_accepted = response.status == 202
                elif is_event_source:
                    response = self._listen(gateway, name, seen)
                    if response.status >= 400:
                        refusal = response.status, response.body
                    if response.status == 502 and not seen:  # a reset can discard what a paused worker had not read
                        self.count("begun again after a cut before any output")
                        is_accepted = False
                    seen += self._some_of(response, dice)[0]
                    is_over = response.status == 204
                else:
                    got, is_over = self._some_of(post(gateway, headers=headers, **request), dice)
                    if not (got.startswith(seen) or seen.startswith(got)):
                        if not any(STORE_FAILED in each.log for each in self._gateways):
                            return f"{name} contradicts what its client had seen"
                        self.count("begun again after the store failed")
                        seen = b""
                    seen = max(seen, got, key=len)
            except (OSError, HTTPException):
                is_over = False
            if is_over:
                return self._fault_in(format, seen, number)
            self.count("further requests")
            time.sleep(dice.uniform(0, 0.3))
        return f"{name} never ended. It has {seen[-200:]}, and its last refusal was {refusal}"

    def _listen(self, gateway, name, seen):
        ids = re.findall(rb"(?m)^id: (.+)$", seen)
        return get(gateway, address=f"/v1/answers/{name}", **({"last_event_id": ids[-1]} if ids else {}))

    def _some_of(self, response, dice):
        """Its whole events, and whether those were all. The client may drop at any read."""
        got, is_all = b"", False
        with closing(response), suppress(OSError, HTTPException):
            while response.status == 200 and not is_all:
                if got and dice.random() < 0.1:
                    self.count("drops")
                    break
                more = response._response.read1()
                got, is_all = got + more, not more
        events = re.findall(rb"(?s).*?\n\r?\n", got)
        ours = next((at for at, event in enumerate(events) if SENT_ELSEWHERE in event), None)
        return b"".join(events[:ours]), is_all and ours is None

    def _fault_in(self, format, seen, number):
        try:
            result = reader.read_stream(format, re.sub(rb"(?m)^(id)?: .*\n", b"", seen))
        except AssertionError as error:
            return f"answer {number} is malformed: {error}"
        if (result.text, result.stop) != (answer_of(number).text, "end"):
            return f"answer {number} is {result}"
        self.count("exact answers")
        return None

    def _reply(self, call):
        number = int(re.search(rb"Number (\d+)", call.body)[1])
        with self._lock:
            self._calls[number] += 1
            dice = random.Random(f"{SEED} provider {number} {self._calls[number]}")
        self.count("provider calls")
        frames = answers.stream(call.format, rest_of(answer_of(number), call.json, size=8))
        is_cut = self._calls[number] <= 2 and dice.random() < 0.2 and len(frames.output) > 1
        if is_cut:
            self.count("cuts")
        sent = [*frames.opening, *frames.output[: dice.randrange(1, len(frames.output))]] if is_cut else frames.whole
        return Reply(*(step for frame in sent for step in (frame, 0.03)), *[dice.choice([DROP, RESET])] * is_cut)


@needs_proc
def test_every_client_ends_with_the_exact_text_once(serve, provider, store):
    is_redis = "://" in store
    server = {"stored_responses": store, "on_cut": "continue", "max_resumes": 10, "workers": 1 if is_redis else 2}
    tables = {"server": server, "providers": {f"p{format}": provider.table(format) for format in FORMATS}}
    gateways = [serve(tables) for _ in range(2 if is_redis else 1)]
    chaos = Chaos(provider, gateways)
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        disturbing = pool.submit(chaos.disturb_workers)
        try:
            faults = [fault for fault in pool.map(chaos.client, range(ANSWERS)) if fault]
        finally:
            chaos.is_over.set()
        disturbing.result()
    for timer in chaos.timers:
        timer.join()
    print("\nChaos on", "Redis" if is_redis else "SQLite", dict(chaos.counts))
    assert faults == [] and chaos.counts["exact answers"] == ANSWERS
    assert all(chaos.counts[each.name] for each in SIGNALS)
    assert not any("inside the gateway\nTraceback" in each.log for each in gateways)
