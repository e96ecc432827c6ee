"""The official SDKs and a browser's EventSource, unchanged."""

import os
import signal
import socket
from contextlib import suppress
from types import SimpleNamespace

import anthropic
import openai
import pytest
from google import genai

from tests.engine.resume.model import STORY
from tests.kept.conftest import ADDRESS, NAME, paused, post, the_rest
from tests.ops.test_browser import browser  # noqa: F401
from tests.support import answers
from tests.support.environment import wait_for
from tests.support.process import needs_proc, workers
from tests.support.provider import HANG, Reply, answering
from tests.support.tunnel import Proxy

MESSAGES = [{"role": "user", "content": "Tell the story."}]
TIMEOUT = 0.3  # the first try gives up before the provider answers


def with_openai(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=TIMEOUT, max_retries=5)
    return client.chat.completions.create(model="m", messages=MESSAGES, extra_headers=NAME).choices[0].message.content


def with_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key="unused", timeout=TIMEOUT, max_retries=5)
    with client.messages.stream(model="m", messages=MESSAGES, max_tokens=99, extra_headers=NAME) as stream:
        return stream.get_final_text()


def with_google(url):
    """Its retries leave a stream alone, so the program makes the second call."""
    client = genai.Client(api_key="unused", http_options={"base_url": url})
    request = {"model": "m", "contents": "Tell the story.", "config": {"http_options": {"headers": NAME}}}
    dropped = client.models.generate_content_stream(**request)
    next(dropped)
    dropped.close()
    return "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**request))


@pytest.mark.parametrize("ask", [with_openai, with_anthropic, with_google])
def test_an_sdks_retry_rejoins(single, provider, file, ask):
    gateway = single(stored_responses=file)
    provider.script("m", paused(0.5) if ask is with_google else answering(STORY, before=2 * TIMEOUT))
    assert ask(gateway.url) == STORY.text and len(provider.calls) == 1 and gateway.record(2).operation == "rejoin"


def test_openais_sdk_runs_streams_and_cancels_in_the_background(single, provider, file, go_on):
    responses = openai.OpenAI(base_url=f"{single(stored_responses=file).url}/v1", api_key="unused").responses
    provider.script("m", paused(go_on), paused(HANG))
    queued = responses.create(model="m", input="Tell the story.", background=True)
    with responses.stream(response_id=queued.id, starting_after=2) as stream:
        assert next(stream).sequence_number == 3 and responses.retrieve(queued.id).status == "in_progress"
        go_on.set()
        assert stream.get_final_response().output_text == responses.retrieve(queued.id).output_text == STORY.text
    assert next(responses.retrieve(queued.id, stream=True, starting_after=4)).sequence_number == 5
    with pytest.raises(openai.BadRequestError):
        responses.cancel(queued.id)

    with responses.create(model="m", input="Again.", background=True, stream=True) as stream:
        second = next(stream).response.id
    assert responses.cancel(second).status == responses.retrieve(second).status == "cancelled"
    wait_for(lambda: provider.calls[1].hung_up_at)


LISTEN = """
window.got = {text: "", endings: 0, opened: 0};
window.source = new EventSource(arguments[0]);
source.onopen = () => got.opened++;
source.onmessage = ({data}) => {
  if (data == "[DONE]") got.endings++;
  else got.text += JSON.parse(data).choices[0].delta.content ?? "";
};
"""


class Network(Proxy):
    """Stands between the browser and the gateway, and can drop every connection."""

    def __init__(self, gateway):
        super().__init__(SimpleNamespace(server_address=("127.0.0.1", gateway.port)))
        self._connections = []

    def verify_request(self, connection, _):
        self._connections.append(connection)
        return True

    def drop(self):
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@needs_proc
def test_an_event_source_outlasts_a_dropped_connection_and_a_killed_worker(browser, serve, provider, go_on):  # noqa: F811
    def got(name):
        return browser.run(f"return got.{name}")

    gateway = serve({"server": {"on_cut": "continue"}, "providers": {"p": provider.table("openai")}})
    frames = answers.stream("openai", STORY)
    provider.script("m", Reply(*frames.opening, frames.output[0], go_on, frames.output[1], HANG), the_rest)
    assert post(gateway, headers=NAME | {"prefer": "respond-async"}).status == 202
    with Network(gateway) as network:
        browser.open(f"http://{network.address}/healthz").driver.execute_script(LISTEN, ADDRESS)
        wait_for(lambda: got("text") == STORY.pieces[0])
        network.drop()
        go_on.set()
        wait_for(lambda: "ferry" in got("text"))
        os.kill(workers(gateway)[0], signal.SIGKILL)
        wait_for(lambda: browser.run("return source.readyState == EventSource.CLOSED"))
    assert (got("text"), got("endings"), len(provider.calls)) == (STORY.text, 1, 2) and got("opened") >= 3
