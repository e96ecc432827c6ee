"""The operator's side of one running gateway."""

import base64
import csv
import json
import os
import re
import signal
import sqlite3
import threading
from contextlib import closing, suppress
from http.client import HTTPException

import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from sseproxy import Config, Gateway
from tests.ops.samples import HOSTILE, metric, stored
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import HANG, Reply
from tests.support.questions import PROMPT, key_headers, question, route
from tests.support.serve import SERVE, run_sseproxy


@pytest.fixture
def start(serve, provider, file, tmp_path):
    def start(*, keys=(), arguments=SERVE, **server):
        tables = {"server": {"ledger": str(file), **server}, "providers": {"p": provider.table("openai")}}
        return serve(tables | {"keys": dict(keys)}, arguments=arguments, env={"TMPDIR": str(tmp_path)})

    return start


def streamed(gateway, model="m", **options):
    """Reads a whole answer, and returns its request's id."""
    response = ask(gateway.url, "anthropic", model, stream=True, **options)
    assert response.read().text == answers.TEXT.text
    return response.headers["x-sseproxy-request-id"]


def test_serve_keeps_a_private_ledger_without_being_asked_and_no_prompt_in_it(serve, provider):
    gateway = serve({"providers": {"p": provider.table("openai")}})
    streamed(gateway)
    gateway.stop()
    [day] = json.loads(run_sseproxy("usage", "--json", folder=gateway.folder).stdout)
    assert (day["clean"], day["input_tokens"], day["usd"]) == (1, answers.TEXT.usage.input, None)
    ledger = gateway.folder / "sseproxy.db"
    assert ledger.stat().st_mode & 0o777 == 0o600
    assert PROMPT.encode() not in ledger.read_bytes()


def test_a_request_keeps_the_prices_that_it_began_with(serve, provider):
    frames, renamed = answers.stream("openai"), threading.Event()
    provider.script("m", Reply(*frames.cut, renamed, *frames.finish, *frames.terminator))
    prices = {"before/m": {"input": 0, "output": 1e6}}
    gateway = serve({"providers": {"before": provider.table("openai")}, "prices": prices})
    response = ask(gateway.url, "openai", stream=True)
    gateway.configure({"providers": {"after": provider.table("openai")}})
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: b"provider=after" in send(gateway.url + "/").body)
    renamed.set()
    assert response.read().stop
    gateway.stop()
    [day] = json.loads(run_sseproxy("usage", "--json", folder=gateway.folder).stdout)
    assert day["usd"] == answers.TEXT.usage.output


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_stopping_loses_no_row_not_even_of_an_open_stream(start, provider, file, stop):
    provider.script("endless", Reply(*answers.stream("openai").cut, HANG))
    gateway = start(workers=2, drain_timeout=0.1)
    still_open = [ask(gateway.url, "openai", "endless", stream=True) for _ in range(6)]
    wait_for(lambda: metric(send(gateway.url + "/metrics").body, "open_streams") == 6)
    expected = {streamed(gateway): "clean" for _ in range(20)}
    gateway.signal(stop)
    for response in still_open:
        assert response.read().error
        expected[response.headers["x-sseproxy-request-id"]] = "failed"
    wait_for(lambda: gateway.process.poll() is not None, "the server to stop")
    assert sorted((row.id, row.ending) for row in stored(file)) == sorted(expected.items())


def test_after_kill_9_the_ledger_is_whole_and_goes_on(start, file):
    gateway = start(workers=2)

    def keep_asking():
        with suppress(OSError, HTTPException):
            while ask(gateway.url, "openai").body:
                pass

    clients = [threading.Thread(target=keep_asking) for _ in range(4)]
    for client in clients:
        client.start()
    wait_for(lambda: len(stored(file)) >= 50)
    written = stored(file)
    os.killpg(gateway.process.pid, signal.SIGKILL)
    for client in clients:
        client.join()

    gateway = start()
    last = streamed(gateway)
    gateway.stop()
    rows = stored(file)
    assert (rows[: len(written)], rows[-1].id) == (written, last)
    with closing(sqlite3.connect(file)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    [total] = json.loads(run_sseproxy("usage", "--ledger", file, "--by=key", "--json", folder=file.parent).stdout)
    assert (total["requests"], total["input_tokens"]) == (len(rows), sum(row.tokens[0] for row in rows))


def test_a_locked_file_breaks_no_stream_is_reported_and_catches_up(start, file):
    limited = {"key_env": "TEAM_KEY", "admin": True, "requests_per_minute": 100, "tokens_per_day": 10_000}
    gateway, key = start(keys={"team": limited}), made_up_key("TEAM_KEY")
    with closing(sqlite3.connect(file, timeout=30)) as db:
        db.execute("BEGIN IMMEDIATE")
        ids = [streamed(gateway, key=key) for _ in range(5)]
        assert "database is locked" in gateway.wait_for_log("The ledger is failing")
        assert metric(send(f"{gateway.url}/metrics?key={key}").body, "ledger_failing_workers") == 1
    gateway.stop()
    assert sorted(row.id for row in stored(file)) == sorted(ids)


def test_a_full_disk_breaks_no_stream_and_is_reported(start, file):
    gateway = start(arguments=["tests.ops.small_disk", *SERVE[1:]])

    def reported():
        streamed(gateway)
        return "The ledger is failing" in gateway.log

    wait_for(reported)
    assert f"{file}: " in gateway.wait_for_log("The ledger is failing")
    streamed(gateway)


def test_a_hostile_model_name_stays_text_everywhere(start, file):
    gateway = start()
    script, formula, *unprintable = HOSTILE
    for name in script, formula:
        assert f" model={json.dumps(name)} " in gateway.wait_for_log(streamed(gateway, name))
    for name in unprintable:
        ask(gateway.url, "openai", name).read()
    wait_for(lambda: len(stored(file)) == len(HOSTILE))

    page = send(gateway.url).body.decode()
    assert "&lt;script&gt;document.title" in page
    assert page.count("<script") == 1  # the page's own
    metrics = send(gateway.url + "/metrics").body
    assert metric(metrics, "requests_total") == len(HOSTILE)
    assert not re.search(rb"script|cmd|DROP", metrics)
    table = run_sseproxy("usage", "--ledger", file, "--by=model", "--csv", folder=file.parent).stdout
    assert {f"'{script}", f"'{formula}"} <= {row["model"] for row in csv.DictReader(table.splitlines())}
    gateway.stop()
    assert gateway.log.count("\n") == 2 + len(HOSTILE)  # after the address, and the word on stored responses
    assert "\x1b" not in gateway.log + page + table


def test_with_keys_the_page_and_metrics_need_an_admin(start):
    gateway = start(keys={"team": {"key_env": "TEAM_KEY"}, "boss": {"key_env": "ADMIN_KEY", "admin": True}})
    admin = made_up_key("ADMIN_KEY")
    typed_in_a_browser = {"authorization": "Basic " + base64.b64encode(f"me:{admin}".encode()).decode()}
    for url in gateway.url, gateway.url + "/metrics":
        nobody = send(url)
        assert (nobody.status, nobody.headers["www-authenticate"][:5]) == (401, "Basic")
        assert send(url, headers=key_headers("openai", "wrong")).status == 401
        assert send(url, headers=key_headers("openai", made_up_key("TEAM_KEY"))).status == 403
        assert send(url, headers=key_headers("openai", admin)).status == 200
        assert send(url, headers=typed_in_a_browser).status == 200


def test_a_mounted_gateway_links_under_its_prefix_and_writes_no_file(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("SERVER_SOFTWARE", "gunicorn/27")
    gateway = Gateway(Config.from_dict({"providers": {"p": provider.table("openai")}}))
    client = Client(DispatcherMiddleware(NotFound(), {"/llm": gateway}))
    client.post("/llm" + route("openai"), json=question("openai", "a-model"), buffered=True)
    for path in "/llm", "/llm/":
        page = client.get(path).text
        assert "p/a-model" in page
        links = re.findall('(?:href|src|action)="(?!#|data:)(.+?)"', page)
        assert "/llm/metrics" in links and all(link.startswith("/llm/") for link in links)
    assert metric(client.get("/llm/metrics").data, "requests_total") == 1
    assert not list(tmp_path.iterdir())
