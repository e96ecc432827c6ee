"""The page for spend, and the periods of the list of requests."""

import csv
import html
import re
from datetime import UTC, datetime
from urllib.parse import parse_qsl

import pytest

from sseproxy.web.status_pages.requests import requests_page
from sseproxy.web.status_pages.spend import spend_csv, spend_page
from tests.ops.pages import site_of, text_of
from tests.ops.samples import HOSTILE, record, row

MARCH = {"since": "2024-03-01", "until": "2024-03-31"}


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.fixture
def site(operations, location):
    ops, atlas = operations(location), {"tags": {"project": "atlas"}, "team": "search", "user": "ann"}
    for day in "02-29T23:59", "03-01", "03-05", "03-31T23:59", "04-01":
        ops.record(record(started_at=at(f"2024-{day}"), **atlas))
    ops.record(record("big", started_at=at("2024-03-05"), key="other", tags={"project": "=cmd()"}))
    ops.record(record("free", provider="unpriced", started_at=at("2024-03-06")))
    return site_of(ops)


def test_a_past_month_by_each_kind_of_group(site):
    expected = {
        "key": "team >$0.30 75% 4 400 80 other $0.10 25% 1",
        "team": "search $0.30 75% 3 300 60 (none) >$0.10 25% 2",
        "user": "ann $0.30 75% 3 300 60 (none) >$0.10",
        "model": "m $0.30 75% 3 300 60 big $0.10 25% 1 100 20 free unknown 0% 1",
        "tag:project": "atlas $0.30 75% 3 300 60 =cmd() $0.10 25% 1 100 20 (none) unknown",
    }
    for by, rows in expected.items():
        page, _ = spend_page(site, MARCH | {"by": by})
        assert rows in text_of(page, "groups") and text_of(page, "chart").startswith(">$0.40")
        assert page.count("data-value=") == 31 and 'data-value="2024-03-05 · $0.20"' in page
        assert '<option value="tag:project"' in page


@pytest.mark.parametrize("by", ["key", "team", "model", "provider", "tag:project"])
def test_this_month_is_the_default_and_adds_up_as_a_longer_period_does(operations, location, by):
    ops = operations(location)
    for fields in {}, {"team": "search", "tags": {"project": "atlas"}}, {"provider": "unpriced", "key": "other"}:
        ops.record(record(**fields))
    month, always = (spend_page(site_of(ops), {"by": by, "since": since})[0] for since in ("", "2001-01-01"))
    assert text_of(month, "groups") == text_of(always, "groups") and text_of(month, "chart").startswith(">$0.20")


def test_a_part_of_a_month_has_only_its_own_keys(site):
    assert "other" not in text_of(spend_page(site, {"since": "2024-03-06", "until": "2024-03-31"})[0], "groups")


def test_a_group_leads_to_its_requests_in_that_period(site):
    link = re.search(r'href="/requests\?(.*?)">atlas', spend_page(site, MARCH | {"by": "tag:project"})[0])[1]
    page, _ = requests_page(site, dict(parse_qsl(html.unescape(link))))
    assert re.findall(r"2024-\d\d-\d\d", text_of(page, "requests")) == ["2024-03-31", "2024-03-05", "2024-03-01"]


def test_a_long_period_has_a_bar_for_each_month(site):
    page, _ = spend_page(site, {"since": "0001-01-01", "until": "9999-12-31"})
    assert re.findall('data-value="(.*?)"', page) == ["2024-02 · $0.10", "2024-03 · &gt;$0.40", "2024-04 · $0.10"]


def test_the_csv_has_the_same_figures_and_runs_nothing(site):
    with site.recorder.ledger.reader() as ledger:
        text, name = spend_csv(ledger, MARCH | {"by": "tag:project"})
    rows = {each["tag:project"]: each["usd"] for each in csv.DictReader(text.splitlines())}
    assert rows == {"": "", "'=cmd()": "0.1", "atlas": "0.3"} and name == "spend-2024-03-01-2024-03-31.csv"


@pytest.mark.parametrize("name", ["by", "since", "until"])
def test_a_mistake_in_the_query_is_named(operations, name):
    site = site_of(operations(False))
    for text in HOSTILE:
        page, status = spend_page(site, {name: text})
        assert status == 400 and f"{name}: " in text_of(page) and "<script>" not in page


def test_a_period_is_found_among_many_rows_although_some_came_late(operations, location, ledger, monkeypatch):
    rows = [row(started_at=at("2024-03-01") + 60 * minute) for minute in range(1200)]
    for late in range(100, 1200, 50):
        rows[late].started_at = at("2024-01-01")
    ledger.append(rows)
    monkeypatch.setattr("sseproxy.web.queries.SEARCH_SECONDS", 0)  # so each page reads 50 rows
    site, pages = site_of(operations(location)), []
    query = {"since": "2024-03-01T08:00", "until": "2024-03-01T11:00:00+01:00"}
    while query:
        page, _ = requests_page(site, query)
        pages.append(re.findall(r'class="when"><a href="/requests/(\w+)"', page))
        older = re.search(r'rel="next" href="/requests\?(.*?)"', page)
        query = older and dict(parse_qsl(html.unescape(older[1])))
    wanted = [each.id for minute, each in enumerate(rows) if 480 <= minute < 600 and minute % 50]
    assert [each for page in pages for each in page] == wanted[::-1] and len(pages) <= 4
