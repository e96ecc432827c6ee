import random
import sqlite3
import time
from contextlib import closing

import pytest

from sseproxy.core.record import Attempt
from sseproxy.storage.ledger import redis as redis_ledger
from sseproxy.storage.ledger.interface import MAX_PROBES, index_update
from sseproxy.storage.ledger.store import Filter, find, open_ledger, search
from sseproxy.storage.ledger.totals import DAY, ENDINGS, expired
from tests.ops.samples import row

CHOICES = {"ending": ENDINGS, "key": "ab", "provider": "pqr", "user": "uv", "tag": ("t=1", "t=2", "t=3")}


def index(ledger, count=10**6):
    after = ledger.indexed_to()
    assert ledger.index(index_update(after, ledger.entries(count, after, oldest_first=True)))


def all_pages(ledger, wanted, count):
    rows, older = search(ledger, wanted, count)
    while older:
        more, older = search(ledger, wanted, count, older)
        assert len(more) <= count
        rows += more
    return rows


@pytest.mark.parametrize("indexed", [0, 120, 200])
def test_pages_hold_each_matching_row_once_however_far_the_index_is(ledger, indexed, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.ledger.store.MAX_UNINDEXED", 40)
    monkeypatch.setattr("sseproxy.storage.ledger.sqlite.MAX_PROBES", 24)
    monkeypatch.setattr(redis_ledger, "MARKED", redis_ledger.MARKED.replace(str(MAX_PROBES), "24"))
    chance = random.Random(indexed)
    facts = [{name: chance.choice(values) for name, values in CHOICES.items()} for _ in range(200)]
    rows = [
        row("m", each["provider"], each["ending"], key=each["key"], user=each["user"], tags={"t": each["tag"][2:]})
        for each in facts
    ]
    ledger.append(rows)
    if indexed:
        index(ledger, indexed)
    for size in [*range(6)] * 4:
        wanted = {name: chance.choice(CHOICES[name]) for name in chance.sample(list(CHOICES), size)}
        expected = [each for each, fact in zip(rows, facts, strict=True) if wanted.items() <= fact.items()]
        assert all_pages(ledger, Filter(**wanted), chance.choice([3, 10, 500])) == expected[::-1]
    assert [find(ledger, each.id) for each in rows[::33]] == [[each] for each in rows[::33]]


def test_the_last_page_leads_nowhere(ledger):
    ledger.append([row(), row()])
    index(ledger)
    for wanted in Filter(), Filter(key="team"):
        assert search(ledger, wanted, 2).older is None
    assert [len(search(ledger, Filter(key="team"), 2, before).rows) for before in (-5, 1, 10**30)] == [0, 0, 2]


def test_an_indexed_row_is_found_without_reading_the_others(ledger, monkeypatch):
    ledger.append([row(id="wanted"), *(row() for _ in range(50))])
    index(ledger)
    read, entries = [], ledger.entries
    monkeypatch.setattr(ledger, "entries", lambda *arguments: read.extend(found := entries(*arguments)) or found)
    assert [each.id for each in find(ledger, "wanted")] == ["wanted"]
    assert read == []


def test_a_provider_is_found_by_an_attempt_that_a_fallback_hid(ledger):
    hidden = row(attempts=[Attempt(provider="a", model="m", request_id="first"), Attempt(provider="b", model="m")])
    ledger.append([hidden, row()])
    index(ledger)
    assert search(ledger, Filter(provider="a"), 5).rows == find(ledger, "first") == [hidden]


def test_a_caller_cannot_hide_a_request_by_using_its_id(ledger):
    ledger.append([wanted := row(), *(row(caller_request_id=wanted.id) for _ in range(30))])
    assert find(ledger, wanted.id) == [wanted]


def test_pruning_takes_the_marks_too_and_later_rows_are_found(ledger):
    ledger.append([row(id="old"), row()])
    index(ledger)
    marks = [mark for mark, _ in index_update(0, ledger.entries(5)).marks]
    assert ledger.prune(expired(time.time() + 3 * DAY, 1))
    assert [ledger.marked([mark], 1, 2**62) for mark in marks] == [([], None)] * len(marks)
    ledger.append([new := row()])
    index(ledger)
    assert (find(ledger, "old"), find(ledger, new.id)) == ([], [new])


def test_the_index_outlives_a_vacuum(file):
    with closing(open_ledger(file)) as ledger:
        ledger.append([row(started_at=0), kept := row()])
        index(ledger)
        ledger.prune(expired(time.time(), 1))
        with closing(sqlite3.connect(file)) as db:
            db.execute("VACUUM")
        assert find(ledger, kept.id) == [kept]
