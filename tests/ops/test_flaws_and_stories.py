"""What an operator sees of flawed answers, and of the requests that shared a kept answer."""

import json

import pytest

from sseproxy.accounting import writer
from sseproxy.config.schema import Model
from sseproxy.core.record import Attempt
from sseproxy.monitoring.metrics import MAX_UNNAMED_MODELS
from sseproxy.storage.ledger import store
from sseproxy.web.status_pages.requests import request_page, requests_page
from tests.ops.pages import site_of, status_page, text_of
from tests.ops.samples import HOSTILE, TOKENS, indexed, metric, record
from tests.ops.test_show import run
from tests.support.environment import wait_for


def attempt(provider, flaw=None, model="m"):
    return Attempt(provider=provider, model=model, ending="failed" if flaw else "clean", flaw=flaw, tokens=TOKENS)


def reader(operation, number, **fields):
    usual = {"attempts": [], "tokens": None, "answer_of": "first"}
    return record(id=f"reader-{number}", operation=operation, **usual | fields)


@pytest.fixture
def flawed(operations, location):
    ops = operations(location)
    ops.record(record(id="saved", ending="repaired", attempts=[attempt("unpriced", "empty"), attempt("paid")]))
    ops.record(record(id="lost", ending="failed", flaw="bad_json", attempts=[attempt("unpriced", "bad_json")]))
    ops.record(record(id="sound", attempts=[attempt("unpriced")]))
    ops.record(record(id="refused", ending="failed", provider="unpriced", tokens=None))
    ops.record(record(id="counted", operation="count"))
    ops.flush()
    return ops


def test_the_overview_and_the_metrics_have_a_rate_for_each_target(flawed):
    assert "paid/m 1 0 0% unpriced/m 3 2 66.7%" in text_of(status_page(flawed), "flaws")
    text = flawed.exposition()[0]
    assert [metric(text, "answers_total", provider=name, model="m") for name in ("paid", "unpriced")] == [1, 3]
    assert (metric(text, "flaws_total"), metric(text, "flaws_total", provider="unpriced", flaw="empty")) == (2, 1)


@pytest.mark.parametrize(("flaw", "found"), [("empty", ["saved"]), ("any", ["saved", "lost"]), ("loop", [])])
def test_requests_are_filtered_by_the_flaw_of_any_attempt(flawed, flaw, found):
    page, _ = requests_page(site_of(flawed), {"flaw": flaw})
    assert [name for name in ("saved", "lost", "sound", "refused") if f'/requests/{name}"' in page] == found


def test_a_request_shows_its_flaws(flawed, location):
    assert "Flaw empty" in text_of(request_page(site_of(flawed), "saved")[0], "attempts")
    assert "Flaw bad_json" in text_of(request_page(site_of(flawed), "lost")[0], "request")
    assert run(location, "lost").output.count("flaw             bad_json") == 2


def test_clients_cannot_take_the_label_of_a_configured_model(operations):
    ops = operations(False)
    ops.start()
    config = ops._config
    config.models["fast"] = Model(targets=("paid/named",))
    ops.reload(config)
    for name in [*map(str, range(MAX_UNNAMED_MODELS + 5)), "named"]:
        ops.record(record(name))
    assert [metric(ops.exposition()[0], "answers_total", model=name) for name in ("named", "(other)")] == [1, 5]


@pytest.mark.parametrize("asked", ["first", "reader-1", "reader-2"])
def test_any_request_tells_the_whole_story(operations, location, monkeypatch, asked):
    monkeypatch.setattr(writer, "INDEX_SECONDS", 0)
    ops = operations(location)
    ops.record(record(id="first", ending="abandoned"))
    ops.record(reader("rejoin", 1, key=HOSTILE[0]))
    ops.record(reader("generate", 2, attempts=[attempt("paid", model="other")]))
    ops.record(reader("cached", 3))
    ops.record(reader("cached", 4, answer_of="another"))
    ops.flush()
    wait_for(lambda: indexed(location))
    page = request_page(site_of(ops), asked)[0]
    assert HOSTILE[0] not in page
    for text in text_of(page, "answer"), run(location, asked).output:
        told = ["team began it at paid/m", "rejoined", "team took over at paid/other", "team got it from the cache"]
        assert sorted(told, key=text.index) == told
        assert text.count("from the cache") == 1 and "it cost $0.20" in text
    [story] = [each["kept_answer"] for each in json.loads(run(location, asked, "--json").output)]
    assert (story["id"], story["usd"], len(story["requests"])) == ("first", 0.2, 4)


def test_an_answer_is_found_although_its_first_request_has_no_row(operations, location):
    ops = operations(location)
    ops.record(reader("generate", 1, attempts=[attempt("paid")]))
    for text in text_of(request_page(site_of(ops), "first")[0], "answer"), run(location, "first").output:
        assert "has no row" in text and "it cost >$0.10" in text


def test_many_readers_hide_no_cost(operations, location, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORY", 3)
    ops = operations(location)
    ops.record(record(id="first"))
    ops.record(reader("generate", 0, attempts=[attempt("paid")]))
    for number in range(1, 9):
        ops.record(reader("cached", number))
    ops.flush()
    text = run(location, "first").output
    assert text.count("from the cache") == 3 and "More requests" in text and "it cost $0.20" in text
