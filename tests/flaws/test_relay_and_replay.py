"""`relay` and `replay` judge an answer beside its request, as the gateway does."""

import pytest
import requests
import responses
from click.testing import CliRunner

import sseproxy
from sseproxy.cli.main import main
from tests.flaws.test_judge import ANY_JSON, HERMES, RESULTS, WITH_TOOLS
from tests.support import answers
from tests.support.answers import Answer
from tests.translate.rig import BASE_URL, asked, send


def relayed(answer, to, **request):
    records = []
    with responses.RequestsMock() as mock:
        mock.post(BASE_URL, body=answers.body("openai", answer))
        upstream = requests.post(BASE_URL, stream=True, timeout=5, **request)
        response = sseproxy.relay(upstream, "openai", to=to, on_complete=records.append)
        response.get_data()
        response.close()
    return response.status_code, records[0].flaw


@pytest.mark.parametrize(
    ("fields", "answer", "to", "expected"),
    [
        ({}, Answer(), None, (200, "empty")),
        ({"messages": RESULTS}, Answer(), None, (200, None)),
        (WITH_TOOLS, Answer((HERMES,)), None, (200, "call_as_text")),
        (ANY_JSON, answers.TEXT, "anthropic", (502, "bad_json")),
    ],
)
def test_relay_reads_the_request_that_the_view_sent(fields, answer, to, expected):
    assert relayed(answer, to, json=asked("openai", fields)) == expected


@pytest.mark.parametrize("data", [None, "no JSON", b"[]"])
def test_relay_leaves_an_answer_alone_if_it_cannot_read_the_request(data):
    assert relayed(Answer(), None, data=data) == (200, None)


@pytest.mark.parametrize(("text", "now"), [("```json\n{}\n```", "200, repaired"), ("Sure!", "502, failed")])
def test_replay_mends_and_judges_as_the_gateway_did(tmp_path, text, now):
    provider = {"format": "anthropic", "base_url": BASE_URL}
    tables = {"server": {"captures": str(tmp_path)}, "providers": {"p": provider}}
    trip = send(tables, "openai", asked("openai", ANY_JSON), [(200, "anthropic", Answer((text,)))])
    report = CliRunner().invoke(main, ["replay", str(tmp_path / f"{trip.record.id}.json")]).stdout
    assert f"Now: status {now}" in report and "the same bytes" in report
