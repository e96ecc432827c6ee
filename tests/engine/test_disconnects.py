"""A client that leaves. No keep-alive is due unless a test asks for one, so no failed write can give it away."""

import pytest

from tests.support import answers
from tests.support.client import ask
from tests.support.environment import PATIENCE, wait_for
from tests.support.provider import HANG, JSON, Reply, answering, refusal
from tests.support.questions import FORMATS
from tests.support.sockets import begin, silent_server, table_for

NEVER = 1000
WAITS = {
    "before the status line": (True, Reply(before=HANG)),
    "during the preamble": (True, Reply(*answers.stream("openai").opening, HANG)),
    "JSON, before the status line": (False, Reply(before=HANG)),
    "JSON, during the body": (False, Reply(b'{"id": ', HANG, content_type=JSON)),
}


@pytest.mark.parametrize("format", FORMATS)
def test_leaving_while_the_provider_is_silent_closes_its_connection(provider, single, format):
    provider.script("m", Reply(*answers.stream(format).cut, HANG))
    gateway = single(format, keepalive=NEVER)
    response = ask(gateway.url, format, stream=True)
    response.read_until("北".encode())
    response.close()
    wait_for(lambda: provider.calls[0].hung_up_at, "the provider's connection to close")
    assert (gateway.record().status, gateway.record().ending) == (200, "abandoned")


@pytest.mark.parametrize("wait", WAITS)
def test_leaving_before_output_cancels_with_no_fallback_or_cool_down_and_frees_the_slot(provider, chain, wait):
    stream, reply = WAITS[wait]
    provider.script("first", reply, answering(answers.TEXT))
    gateway = chain(keepalive=NEVER, max_streams=1)
    with begin(gateway.url, stream=stream):
        call = provider.wait_for_call()
    wait_for(lambda: call.hung_up_at, "the provider's connection to close")
    record = gateway.record()
    assert (record.status, record.ending, [each.ending for each in record.attempts]) == (
        499,
        "abandoned",
        ["abandoned"],
    )
    assert ask(gateway.url, "openai").read().stop
    assert [call.model for call in provider.calls] == ["first", "first"]


def test_leaving_during_a_later_attempt_tries_no_further_target(provider, embed):
    provider.script("first", refusal("openai", 503))
    provider.script("second", Reply(before=HANG))
    gateway = embed({"p": provider.table("openai")}, {"m": ["p/first", "p/second", "p/third"]}, keepalive=NEVER)
    with begin(gateway.url):
        provider.wait_for_call(2)
    assert [each.ending for each in gateway.record().attempts] == ["failed", "abandoned"]


def test_leaving_while_the_gateway_connects_ends_the_request(embed):
    with silent_server() as server:
        gateway = embed({"p": table_for(server, "https")}, keepalive=NEVER, connect_timeout=NEVER)
        with begin(gateway.url):
            connection, _ = server.accept()
        with connection:
            assert gateway.record().ending == "abandoned"


@pytest.mark.parametrize("client", ["anthropic", "openai"])
def test_an_abandoned_answer_has_one_record_with_its_input_and_partial_output(provider, single, client):
    answer = answers.Answer(("Hello",), usage=answers.Usage(25, 900))
    provider.script("m", Reply(*answers.stream("anthropic", answer).cut, HANG))
    gateway = single("anthropic")
    response = ask(gateway.url, client, stream=True)
    response.read_until(b"Hello")
    response.close()
    record = gateway.record()
    assert (record.ending, record.tokens.input, record.tokens.output) == ("abandoned", 25, 1)
    assert record.tokens_partial
    assert ask(gateway.url, client, "other").read().stop
    assert gateway.record(2).model == "other" and len(gateway.records) == 2


def test_an_abandoned_chat_stream_has_no_usage_and_says_that_more_may_be_billed(provider, single):
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    gateway = single()
    ask(gateway.url, "openai", stream=True).close()
    assert (gateway.record().tokens, gateway.record().tokens_partial) == (None, True)


@pytest.mark.parametrize(
    "reply", [Reply(before=HANG), Reply(*answers.stream("openai").cut, HANG)], ids=["early", "late"]
)
def test_where_the_server_hides_the_socket_a_keep_alive_finds_the_client_gone(provider, single, reply):
    provider.script("m", reply)
    gateway = single(hide_socket=True, keepalive=0.02, idle_timeout=10 * PATIENCE)
    with begin(gateway.url):
        call = provider.wait_for_call()
    wait_for(lambda: call.hung_up_at, "the provider's connection to close")
    assert gateway.record().ending == "abandoned"


def test_gunicorn_shows_a_leaving_client_too(provider, serve):
    gateway = serve({"server": {"keepalive": NEVER}, "providers": {"p": provider.table("openai")}})
    waits = [*WAITS.values(), (True, Reply(*answers.stream("openai").cut, HANG))]
    for number, (stream, reply) in enumerate(waits, 1):
        provider.script("m", reply)
        with begin(gateway.url, stream=stream):
            provider.wait_for_call(number)
        wait_for(lambda: provider.calls[-1].hung_up_at, "the provider's connection to close")
    wait_for(lambda: gateway.log.count("ending=abandoned") == len(waits), "every record")
