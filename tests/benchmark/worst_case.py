"""The most memory that callers who try can make one worker take, with the default settings.

Run it as `python -m tests.benchmark.worst_case [WORDS]`; the words choose rows. It needs Linux and 3 GB.
In each row, eight keys fill every slot of a fresh worker. The provider answers only once all requests are in.
"""

import gzip
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from typing import NamedTuple

from tests.benchmark.processes import Tree
from tests.support import answers
from tests.support.environment import made_up_key
from tests.support.serve import Served

SLOTS, KEYS, MB = 512, [f"KEY_{number}" for number in range(8)], 10**6
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


class Requests(NamedTuple):
    count: int
    path: str
    body: bytes | None  # compressed
    in_turn: bool = False  # each is sent once the one before has output
    is_kept: bool = False


def requests(count, path, **fields):
    return Requests(count, path, gzip.compress(json.dumps({"model": "m"} | fields, separators=(",", ":")).encode(), 1))


def wide(size):
    """Python keeps this text at 4 bytes a character, and only its slower parser takes it."""
    return "x" * size + "😀\ud83d"


def chats(count, texts, **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return requests(count, CHAT, messages=messages, **fields)


def filler(count):
    return chats(count, [wide(255_000)])


def kept(*rows):
    return [each._replace(is_kept=True) for each in rows]


def stored(ask):
    """Each key stores one conversation."""
    turn = requests(1, RESPONSES, input=wide(30 * MB))
    for number in range(len(KEYS)):
        id = json.loads(ask(number, turn)[1])["id"]
        yield (
            requests(1, RESPONSES, input="Go on.", previous_response_id=id),
            Requests(1, f"{RESPONSES}/{id}/input_items", None),
        )


def stored_rows(ask):
    follow_ups, lists = zip(*stored(ask), strict=True)
    return [*follow_ups, *lists] * (SLOTS // 2 // len(KEYS))


def open_streams(path, **fields):
    """Each has had its first output, and so has given up most of its weight."""
    return [requests(SLOTS, path, stream=True, **fields)._replace(in_turn=True)]


ROWS = {
    "Ordinary agents, 400 KB each": lambda ask: [chats(SLOTS, ["def f(a, b):\n    return {a: [b]}  # é\n" * 50] * 175)],
    "The largest texts": lambda ask: [chats(16, [wide(60 * MB)]), filler(SLOTS - 16)],
    "Texts of 3 MB": lambda ask: [chats(64, [wide(3 * MB)]), filler(SLOTS - 64)],
    "The most messages": lambda ask: [chats(16, ["x"] * 199_000), chats(SLOTS - 16, ["x"] * 1500)],
    "Stored conversations of 30 MB": stored_rows,
    "Open streams with a history of 1 MB": lambda ask: open_streams(
        CHAT, messages=[{"role": "user", "content": wide(MB) + "open stream"}]
    ),
    "Open streams that repeat instructions of 240 KB": lambda ask: open_streams(
        RESPONSES, instructions=wide(240_000), input="open stream"
    ),
    "JSON replies of 30 MB": lambda ask: [chats(32, ["large reply"]), filler(SLOTS - 32)],
    "Events of 30 MB": lambda ask: [chats(32, ["large reply"], stream=True), filler(SLOTS - 32)],
    "Kept events of 30 MB": lambda ask: kept(chats(32, ["large reply"], stream=True), filler(SLOTS - 32)),
    "Large replies and large texts": lambda ask: [
        chats(16, ["large reply"]),
        chats(16, [wide(55 * MB)]),
        filler(SLOTS - 32),
    ],
}


class Provider(ThreadingHTTPServer):
    """It speaks Anthropic's format, so every request is translated. It keeps no request."""

    request_queue_size = SLOTS

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.may_answer, self.calls = threading.Event(), []
        large = answers.Answer(("x" * 30 * MB + "😀",))
        self.small = answers.body("anthropic")
        self.large = answers.body("anthropic", large)
        self.large_stream = b"".join(answers.stream("anthropic", large).whole)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        large = server.large_stream if b'"stream":true' in body else server.large
        reply = large if b"large reply" in body else server.small
        start = b""
        if b"open stream" in body:
            frames = answers.stream("anthropic")
            start = b"".join([*frames.opening, *frames.output])
            reply = b"".join(frames.whole).removeprefix(start)
        del body
        server.calls.append(self.path)
        with suppress(OSError):
            self.send_response(200)
            self.send_header("content-length", str(len(start) + len(reply)))
            self.end_headers()
            self.wfile.write(start)
            server.may_answer.wait()
            self.wfile.write(reply)

    def log_message(self, *_):
        pass


def measure(provider, make):
    """The worker's growth in MB, and how many requests were answered."""

    def ask(number, request):
        headers = {"x-api-key": made_up_key(KEYS[number % len(KEYS)]), "content-encoding": "gzip"}
        if request.is_kept:
            headers["idempotency-key"] = f"answer-{number}"
        connection = HTTPConnection("127.0.0.1", gateway.port, timeout=300)
        try:
            with turn if request.in_turn else nullcontext():
                connection.request("POST" if request.body else "GET", request.path, request.body, headers)
                response = connection.getresponse()
            start = response.read(1 << 16)
            while response.read(1 << 16):
                pass
            return response.status, start
        except (OSError, HTTPException):
            return None, b""
        finally:
            connection.close()

    def crowd():
        with ThreadPoolExecutor(SLOTS) as pool:
            sent = [pool.submit(ask, number, request) for number, request in enumerate(everything)]
            deadline = time.monotonic() + 120
            while len(provider.calls) + sum(each.done() for each in sent) < len(sent) and time.monotonic() < deadline:
                time.sleep(0.1)
            provider.may_answer.set()
        statuses.extend(each.result()[0] for each in sent)

    tables = {
        "providers": {"p": {"format": "anthropic", "base_url": f"http://127.0.0.1:{provider.server_port}"}},
        "keys": {name: {"key_env": name} for name in KEYS},
    }
    statuses, turn = [], threading.Lock()
    with redirect_stdout(StringIO()), ExitStack() as stack:
        gateway = stack.enter_context(Served(tables))
        provider.may_answer.set()
        everything = [request for request in make(ask) for _ in range(request.count)]
        provider.may_answer.clear()
        provider.calls.clear()
        growth = Tree(gateway.process.pid).peak_added(crowd)
    return growth, statuses.count(200)


def main(words=""):
    provider = Provider()
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    print(f"| {SLOTS} requests at once | Growth, MB | Answered |\n|---|---|---|")
    for name, make in ROWS.items():
        if words in name:
            growth, answered = measure(provider, make)
            print(f"| {name} | {growth:.0f} | {answered} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
