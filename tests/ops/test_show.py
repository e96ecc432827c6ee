import json

import pytest
from click.testing import CliRunner

from sseproxy.cli.reports import show
from sseproxy.core.record import Attempt, Tokens
from tests.ops.samples import HOSTILE, TOKENS, record, row
from tests.ops.test_usage import fill


def run(location, *arguments):
    return CliRunner().invoke(show, ["--ledger", str(location), *arguments], catch_exceptions=False)


@pytest.mark.parametrize("name", ["own", "ticket-5", "req_1", " req_2\r\n"])
def test_a_request_is_shown_with_its_attempts_by_any_id(operations, location, name):
    cut = Attempt(
        provider="paid",
        model="a",
        status=502,
        sent_status=200,
        ending="failed",
        error="It broke off.",
        seconds=1,
        request_id="req_1",
        resumed=True,
        estimate=Tokens(input=100, output=60),
    )
    whole = Attempt(
        provider="paid",
        model="b",
        key="PAID_KEY",
        status=200,
        ending="clean",
        seconds=2,
        after_seconds=1,
        request_id="req_2",
        tokens=TOKENS,
    )
    attribution = {"user": "ann", "tags": {"project": "atlas"}, "caller_request_id": "ticket-5"}
    ops = operations(location)
    ops.record(record())
    ops.record(record("fast", id="own", started_at=86400, attempts=[cut, whole], seconds=3, **attribution))
    ops.close()
    assert (
        run(location, name).output
        == """\
Request own
  started          1970-01-02 00:00:00 UTC
  ending           clean, status 200
  asked            generate in the openai format
  model            fast
  key              team
  user             ann
  tags             project=atlas
  caller's id      ticket-5
  time             3.00 s, first output after 0.20 s
  tokens           100 input, 20 output
  cost             ~$0.30
  budgets charged  280 tokens and $0.30
Attempt 1: paid/a
  ending           failed, status 200
  error            It broke off.
  then             It broke off after output, and paid/b was asked for the rest.
  provider's id    req_1
  time             1.00 s, from 0.00 s into the request
  estimate         100 input, 60 output
  cost             ~$0.20
Attempt 2: paid/b
  ending           clean, status 200
  provider's key   PAID_KEY
  provider's id    req_2
  time             2.00 s, from 1.00 s into the request
  tokens           100 input, 20 output
  cost             $0.10
"""
    )
    [found] = json.loads(run(location, name, "--json").output)
    assert (found["usd"], found["charged"]["tokens"], found["attempts"][1]["usd"]) == (None, 280, 0.1)


@pytest.mark.parametrize("name", ["nothing", "", "%", "\udcff", "x" * 10**5], ids=range(5))
def test_an_unknown_id_is_an_error(file, name):
    fill(file, row())
    result = run(file, name)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "No request has the id" in result.stderr


def test_an_id_that_many_requests_share_shows_the_newest(file):
    fill(file, *(row(id=f"r{number}", caller_request_id="same") for number in range(30)))
    result = run(file, "same", "--json")
    assert [each["id"] for each in json.loads(result.stdout)] == [f"r{number}" for number in range(29, 9, -1)]
    assert "the newest 20" in result.stderr


@pytest.mark.parametrize("text", HOSTILE)
def test_what_a_client_wrote_is_found_and_stays_text(file, text):
    fill(file, row(text, user=text, tags={text: text}, caller_request_id=text, error=text, repairs=[text]))
    lines = run(file, text).output.split("\n")
    assert lines[0].startswith("Request ")
    assert all(line.isprintable() for line in lines)
