"""The official SDKs on `gateway.transport`."""

import threading

import anthropic
import httpx2
import openai
import pytest
from google import genai

from sseproxy import User
from tests.library.conftest import body
from tests.support.environment import PATIENCE, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


def openai_client(http):
    return openai.OpenAI(base_url="http://gateway/v1", api_key="unused", max_retries=0, http_client=http)


def chat(http):
    for chunk in openai_client(http).chat.completions.create(model="m", messages=HELLO, stream=True):
        yield chunk.choices[0].delta.content


def responses(http):
    for event in openai_client(http).responses.create(model="m", input="Hello", stream=True):
        yield event.type == "response.output_text.delta" and event.delta


def messages(http):
    client = anthropic.Anthropic(base_url="http://gateway", api_key="unused", max_retries=0, http_client=http)
    with client.messages.stream(model="m", max_tokens=100, messages=HELLO) as stream:
        yield from stream.text_stream


def gemini(http):
    client = genai.Client(api_key="unused", http_options={"base_url": "http://gateway", "httpx_client": http})
    for chunk in client.models.generate_content_stream(model="m", contents="Hello"):
        yield chunk.text


SDKS = {chat: openai.APIError, responses: openai.APIError, messages: anthropic.APIError, gemini: genai.errors.APIError}


@pytest.mark.parametrize(("ask", "error"), SDKS.items())
def test_an_sdk_streams_and_raises_on_a_cut(fake, make, records, ask, error):
    http = httpx2.Client(transport=make().transport(User("ada")))
    fake.says("Hel", "lo").cuts("Hel")
    assert list(filter(None, ask(http))) == ["Hel", "lo"]
    came = []
    with pytest.raises(error, match="before the answer was complete"):
        came.extend(filter(None, ask(http)))
    assert came == ["Hel"]
    wait_for(lambda: len(records) == 2)
    assert [(record.key, record.ending) for record in records] == [("user:ada", "clean"), ("user:ada", "failed")]


def test_fallback_tags_and_other_routes(fake, make, records):
    gateway = make(fake.config(models={"m": ["fake/first", "fake/second"]}))
    client = openai_client(httpx2.Client(transport=gateway.transport()))
    fake.refuses(503).says("Hi")
    answer = client.chat.completions.create(model="m", messages=HELLO, extra_headers={"x-sseproxy-tags": "job=night"})
    assert answer.choices[0].message.content == "Hi"
    assert (records[0].target, records[0].tags) == ("fake/second", {"job": "night"})
    assert [model.id for model in client.models.list()] == ["m"]


def test_the_program_is_no_admin(make):
    gateway = make()
    for user, status in [(None, 403), (User("ada"), 403), (User("root", admin=True), 200)]:
        assert httpx2.Client(transport=gateway.transport(user)).get("http://gateway/metrics").status_code == status


@pytest.mark.parametrize("script", [(PATIENCE, "Hello"), ("Hel", PATIENCE, "lo")])
def test_the_read_time_out_stops_the_provider(fake, make, records, script):
    fake.says(*script)
    with pytest.raises(httpx2.ReadTimeout):
        httpx2.Client(transport=make().transport(), timeout=0.3).post(
            "http://gateway/v1/chat/completions", json=body(stream=True)
        )
    wait_for(lambda: fake.hang_ups)
    assert [record.ending for record in records] == ["abandoned"]


def test_the_time_out_is_for_each_read(fake, make):
    fake.says("a b c d e f", pace=0.3)
    assert "".join(filter(None, chat(httpx2.Client(transport=make().transport(), timeout=1.5)))) == "a b c d e f"


@pytest.mark.parametrize("script", [(PATIENCE, "Hello"), ("Hel", PATIENCE, "lo")])
def test_closing_the_client_stops_its_calls_and_leaves_the_gateway_open(fake, make, script):
    gateway = make()
    http = httpx2.Client(transport=gateway.transport(), timeout=None)
    fake.says(*script).says("Hi")
    threading.Thread(target=lambda: wait_for(lambda: fake.requests) and http.close()).start()
    with pytest.raises(httpx2.ReadError):
        http.post("http://gateway/v1/chat/completions", json=body(stream=True))
    wait_for(lambda: fake.hang_ups)
    assert gateway.call(body()).text == "Hi"


def test_closing_a_stream_stops_the_provider(fake, make, records):
    fake.says("Hel", PATIENCE, "lo")
    client = openai_client(httpx2.Client(transport=make().transport()))
    with client.chat.completions.create(model="m", messages=HELLO, stream=True) as stream:
        next(stream)
    wait_for(lambda: fake.hang_ups)
    assert [record.ending for record in records] == ["abandoned"]
