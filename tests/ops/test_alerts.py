"""Each occasion is posted once, whatever the number of workers, and a bad webhook harms nothing."""

import logging
import threading
import time

import pytest
import trustme
from werkzeug.test import Client

from sseproxy.accounting.limits import Payer
from sseproxy.config.schema import ClientKey, Team
from sseproxy.core.errors import ApiError
from sseproxy.core.record import Attempt
from sseproxy.monitoring import alerts
from tests.ops import samples
from tests.ops.pages import text_of
from tests.ops.samples import admitted, enter, record, stored
from tests.support.client import ask
from tests.support.environment import free_port, wait_for
from tests.support.provider import JSON, RESET, Provider, Reply, refusal

HOOK = {"alert_webhook_env": "HOOK"}
TAKEN = Reply(b"{}", content_type=JSON)


class Receiver:
    def __init__(self, provider):
        self.calls, self.replies = provider.calls, []
        provider.reply_to = self._reply_to

    def told(self, count):
        """Waits for so many, and a little longer for one too many."""
        wait_for(lambda: len(self.calls) >= count, f"{count} alerts")
        time.sleep(0.3)
        return [(call.json["event"], call.json["text"]) for call in self.calls]

    def events(self, count):
        return [event for event, _ in self.told(count)]

    def _reply_to(self, call):
        self.calls.append(call)
        return self.replies.pop(0) if self.replies else TAKEN


@pytest.fixture
def receiver(provider, monkeypatch):
    monkeypatch.setenv("HOOK", f"{provider.url}/hooks/s3cret")
    monkeypatch.setattr(alerts, "PAUSES", (0, 0))
    monkeypatch.setattr(alerts, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(alerts, "CALM_SECONDS", 0.1)
    monkeypatch.setattr(samples, "shared_folder", lambda: None)
    return Receiver(provider)


def test_a_budget_is_near_then_spent_and_again_once_it_is_raised(receiver, operations, location):
    def spend(times, budget):
        workers = [operations(location, server=HOOK, usd_per_day=budget) for _ in range(3)]
        return sum(admitted(workers[number % 3], 1) for number in range(times))

    assert spend(7, 1) == 7 and receiver.told(0) == []
    assert spend(2, 1) == 2
    [(event, text)] = receiver.told(1)
    assert event == "budget_near" and "key 'team'" in text and "usd_per_day = 1" in text
    assert spend(6, 1) == 1 and receiver.events(2) == ["budget_near", "budget_spent"]
    assert spend(1, 1.3) == 1 and receiver.events(3)[2:] == ["budget_near"]
    assert spend(6, 1.3) == 2 and receiver.events(4)[3:] == ["budget_spent"]


def test_a_webhook_may_have_a_private_authority(operations, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Provider(authority) as private:
        receiver = Receiver(private)
        monkeypatch.setenv("HOOK", f"{private.url}/hooks")
        ops = operations(tmp_path / "ledger.db", server={**HOOK, "ca_file": str(tmp_path / "ca.pem")}, usd_per_day=0.1)
        assert admitted(ops, 1) == 1 and receiver.events(1) == ["budget_spent"]


def test_only_recent_payers_are_remembered(receiver, operations, location, monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.limits.RECENT_PAYERS", 3)
    ops, requests = operations(location, server=HOOK), [record(key=f"user:{number}") for number in range(10)]
    for each in requests:
        enter(ops, each.id, [Payer("key", each.key, ClientKey(key_env="", tokens_per_day=100))])
    for each in requests:
        ops.record(each)
    told = {text.split("'")[1] for _, text in receiver.told(3)}
    assert {"user:7", "user:8", "user:9"} <= told and "user:0" not in told


def test_a_user_and_a_team_are_named_as_plain_text(receiver, operations, location):
    ops, name = operations(location, server=HOOK), "user:<!channel>"
    payers = [
        Payer("key", name, ClientKey(key_env="", tokens_per_day=150)),
        Payer("team", "a", Team(usd_per_month=0.1)),
    ]
    done = record(key=name, team="a")
    enter(ops, done.id, payers)
    ops.record(done)
    assert sorted(receiver.told(2)) == [
        (
            "budget_near",
            "The key 'user:[!channel]' has used 120 tokens of its budget, tokens_per_day = 150. That is 80%.",
        ),
        ("budget_spent", "The team 'a' has used $0.10 of its budget, usd_per_month = 0.1. It is now refused."),
    ]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<!channel>", "[!channel]"),
        ("<@U123>", "[@|U123]"),
        ("@channel", "@|channel"),
        ("_@all_", "_@|all_"),
        ("a@everyone", "a@|everyone"),
        ("[bill](https://example.com)", "[bill]|(https://example.com)"),
        ("<bill>(https://example.com)", "[bill]|(https://example.com)"),
        ("ada@example.com", "ada@example.com"),
    ],
)
def test_no_name_becomes_a_mention_or_a_link(receiver, provider, name, shown):
    webhook = alerts.Webhook()
    webhook.address = provider.url
    webhook.send(alerts.Alert("budget_spent", f"The key 'user:{name}' is spent."))
    text = wait_for(lambda: receiver.calls)[0].json["text"]
    assert text.replace("\N{ZERO WIDTH SPACE}", "|") == f"The key 'user:{shown}' is spent."


def test_a_budget_that_is_lowered_below_its_use_is_spent(receiver, operations, location):
    assert admitted(operations(location), 3) == 3
    with pytest.raises(ApiError):
        samples.admit(operations(location, server=HOOK, usd_per_day=0.2))
    assert receiver.events(1) == ["budget_spent"]


def test_each_outage_is_told_once_and_so_is_its_end(receiver, operations, location):
    workers = [operations(location, server=HOOK) for _ in range(3)]
    failed = Attempt(provider="paid", model="m", ending="failed", status=503, error="the caller's words")
    for count, attempt in enumerate([failed, Attempt(provider="paid", model="m", ending="clean")] * 2, 1):
        for ops in workers * 4:
            ops.record(record(attempts=[attempt], tokens=None))
        told = receiver.told(count)
    assert [event for event, _ in told] == ["provider_down", "provider_back"] * 2
    assert "'paid' is down" in told[0][1] and "words" not in told[0][1]


@pytest.mark.parametrize(("reply", "was_sent"), [(Reply(before=RESET), False), (refusal("openai", 502), True)])
def test_an_outage_names_only_a_status_that_the_provider_sent(receiver, embed, file, reply, was_sent):
    with Provider() as failing:
        failing.script("m", reply)
        gateway = embed({"p": failing.table("openai")}, ledger=str(file), **HOOK)
        for _ in range(5):
            ask(gateway.url, "openai").read()
        [(event, text)] = receiver.told(1)
    overview = text_of(Client(gateway.app).get("/").text)
    assert event == "provider_down" and "p is down" in overview
    assert ("was a 502" in text, "(502)" in overview) == (was_sent, was_sent)


def test_of_several_machines_one_tells_of_each_failure_of_the_ledger(receiver, operations, redis_server):
    machines = [operations(redis_server.address, server=HOOK) for _ in range(3)]
    for count in 1, 2:
        wait_for(lambda: not any(ops.ledger.problem for ops in machines))
        time.sleep(0.5)
        redis_server.stop()
        assert receiver.events(count) == ["ledger_failing"] * count
        redis_server.start()


def test_of_workers_that_never_reached_the_ledger_one_tells(receiver, operations, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "shared_folder", lambda: tmp_path)
    address = f"redis://127.0.0.1:{free_port()}/0"
    for _ in range(3):
        operations(address, server=HOOK).start()
    assert receiver.events(1) == ["ledger_failing"]


def test_a_webhook_that_hangs_holds_up_no_row(receiver, operations, file):
    receiver.replies = [Reply(b"{}", before=(go_on := threading.Event()))]
    ops = operations(file, server=HOOK, usd_per_day=1)
    assert admitted(ops, 8) == 8 and receiver.events(1) == ["budget_near"]
    assert admitted(ops, 3) == 2
    ops.close()
    assert len(stored(file)) == 10 and len(receiver.calls) == 1
    go_on.set()
    assert receiver.events(2) == ["budget_near", "budget_spent"]


def test_an_alert_is_sent_again_only_if_it_was_certainly_not_taken(receiver, provider):
    receiver.replies = [Reply(status=503), TAKEN, Reply(before=RESET), Reply(status=302, headers={"location": "/b"})]
    webhook = alerts.Webhook()
    webhook.address = provider.url
    for text in "abcd":
        webhook.send(alerts.Alert("budget_near", text))
    assert [text for _, text in receiver.told(5)] == list("aabcd")


@pytest.mark.parametrize(
    "address", ["http://127.0.0.1:{}/s3cret", "http://127.0.0.1:{}/s3cret x", "s3cret", "file:s3cret"]
)
def test_the_address_reaches_no_log(receiver, caplog, address):
    caplog.set_level(logging.DEBUG)
    webhook = alerts.Webhook()
    webhook.address = address.format(free_port())
    webhook.send(alerts.Alert("budget_near", "text"))
    wait_for(lambda: "did not take the alert budget_near" in caplog.text)
    assert "s3cret" not in caplog.text
