import csv
import json
from contextlib import closing

import pytest
from click.testing import CliRunner

from sseproxy.cli.reports import usage
from sseproxy.core.record import Attempt, Tokens
from sseproxy.storage.ledger.store import open_ledger
from sseproxy.storage.ledger.totals import DAY
from tests.ops.samples import HOSTILE, record, row


def run(*arguments):
    return CliRunner().invoke(usage, list(map(str, arguments)), catch_exceptions=False)


def fill(location, *rows):
    with closing(open_ledger(location)) as ledger:
        ledger.append(rows)


@pytest.fixture
def three_days(location):
    fill(
        location,
        row(started_at=0, usd=1.5),
        row("local", "unpriced", "repaired", started_at=DAY, usd=None),
        row(ending="failed", started_at=2 * DAY, key=None, attempts=[], tokens=None, usd=0),
    )
    return location


def test_the_table_never_shows_an_unknown_cost_as_zero(three_days):
    assert [" ".join(line.split()) for line in run("--ledger", three_days).output.splitlines()] == [
        "day requests clean repaired failed abandoned input output cached cache_write reasoning cost",
        "1970-01-01 1 1 0 0 0 100 20 0 0 0 $1.50",
        "1970-01-02 1 0 1 0 0 100 20 0 0 0 unknown",
        "1970-01-03 1 0 0 1 0 0 0 0 0 0 $0.00",
        "total 3 1 1 1 0 200 40 0 0 0 >$1.50",
        "",
        "Requests that lack a price or their full usage: 1",
    ]


def test_json_groups_by_several_things_within_the_days_asked_for(three_days):
    report = json.loads(run("--ledger", three_days, "--by=key", "--by=provider", "--since=1970-01-02", "--json").output)
    assert [(each["key"], each["provider"], each["input_tokens"], each["usd"]) for each in report] == [
        (None, None, 0, 0),
        ("team", "unpriced", 100, None),
    ]
    assert run("--ledger", three_days, "--until=1969-12-31").output == "No requests in this period.\n"


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(file):
    names = [*HOSTILE, "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a,=1", "plain"]
    fill(file, *map(row, names))
    cells = {each["model"] for each in csv.DictReader(run("--ledger", file, "--by=model", "--csv").output.splitlines())}
    assert len(cells) == len(names)
    assert {"'=cmd()", "'+1", "'-1", "'@SUM(A1)", "' =1", "'\\t=1", "a,=1", "plain"} <= cells
    table = run("--ledger", file, "--by=model").output.splitlines()
    assert len(table) == len(names) + 2
    assert all(line.isprintable() for line in table)


def test_the_ledger_is_found_beside_its_configuration_without_any_key(file):
    fill(file, row())
    config = file.with_name("gateway.toml")
    config.write_text('[server]\nledger = "ledger.db"\n[providers.openai]\napi_key_env = "NOT_SET"\n')
    assert json.loads(run("--config", config, "--json").output)[0]["requests"] == 1


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "there is no ledger file at"),
        (["--ledger", "off.toml"], "is not an sseproxy ledger"),
        (["--config", "off.toml"], "server.ledger is false"),
        (["--config", "missing.toml"], "missing.toml: cannot be read"),
        (["--since", "last week"], "--since"),
        (["--since", "2026-02-01", "--until", "2026-01-01"], "later than --until"),
        (["--json", "--csv"], "not both"),
        (["--by", "tag:"], "tag:NAME"),
        (["--by", "tags"], "tag:NAME"),
    ],
)
def test_a_mistake_is_named_and_creates_nothing(tmp_path, monkeypatch, arguments, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "off.toml").write_text("[server]\nledger = false\n")
    result = run(*arguments)
    assert result.exit_code
    assert problem in result.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["off.toml"]


@pytest.fixture
def attributed(location):
    fill(location, row(user="ann", tags={"project": "atlas", "team": "search"}, usd=0.1))
    fill(
        location,
        row(user="ann", tags={"team": "search", "project": "atlas"}, usd=0.2),
        row(user="bob", tags={"project": "borealis"}, usd=0.4, key="other"),
        row(tags={"team": "ads"}, usd=0.8, key="other"),
        row(usd=1.6),
    )
    return location


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        (["user"], [(None, 2, 2.4), ("ann", 2, 0.3), ("bob", 1, 0.4)]),
        (["tag:project"], [(None, 2, 2.4), ("atlas", 2, 0.3), ("borealis", 1, 0.4)]),
        (["tag:unused"], [(None, 5, 3.1)]),
        (
            ["tag:team", "tag:project"],
            [(None, None, 1, 1.6), (None, "borealis", 1, 0.4), ("ads", None, 1, 0.8), ("search", "atlas", 2, 0.3)],
        ),
        (
            ["key", "tag:team"],
            [("other", None, 1, 0.4), ("other", "ads", 1, 0.8), ("team", None, 1, 1.6), ("team", "search", 2, 0.3)],
        ),
    ],
    ids=str,
)
def test_users_and_tags_divide_the_whole(attributed, by, expected):
    report = json.loads(run("--ledger", attributed, *(f"--by={each}" for each in by), "--json").output)
    assert [tuple(each[name] for name in (*by, "requests", "usd")) for each in report] == expected


def test_rounding_leaves_no_empty_line_when_every_request_has_a_user(location):
    fill(location, *(row(user=f"u{number % 3}", usd=0.1 * number) for number in range(30)))
    assert [each["user"] for each in json.loads(run("--ledger", location, "--by=user", "--json").output)] == [
        "u0",
        "u1",
        "u2",
    ]


@pytest.mark.parametrize("by", ["user", "tag:a"])
def test_users_and_tags_stay_text(location, by):
    fill(location, *(row(user=text, tags={"a": text, text: "b"}) for text in [*HOSTILE, "北\ud800"]))
    table = run("--ledger", location, "--by", by).output.splitlines()
    assert len(table) == len(HOSTILE) + 3
    assert all(line.isprintable() for line in table)
    assert '\n"\'=cmd()",' in run("--ledger", location, "--by", by, "--csv").output


def test_each_attempt_is_billed_to_its_own_provider(operations, location):
    broke_off = Attempt(provider="paid", model="m", ending="failed", tokens=Tokens(input=100, output=20))
    refused = Attempt(provider="openai", model="m", ending="failed")
    answered = Attempt(provider="unpriced", model="m", ending="clean", tokens=Tokens(input=7, output=3))
    ops = operations(location)
    ops.record(record(attempts=[broke_off, refused, answered]))
    ops.close()
    report = json.loads(run("--ledger", location, "--by=provider", "--json").output)
    assert [
        [each[name] for name in ("provider", "requests", "input_tokens", "usd", "unpriced")] for each in report
    ] == [
        ["paid", 0, 100, 0.1, 0],
        ["unpriced", 1, 7, None, 1],
    ]
    assert ">$0.10" in run("--ledger", location).output
