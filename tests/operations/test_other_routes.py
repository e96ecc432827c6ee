"""Completions, rerank, moderations, images and audio, mostly through the official SDK."""

import http.client
import threading
import tracemalloc

import openai
import pytest
from werkzeug import Request

from tests.support import answers
from tests.support.answers import DONE, encode, frame
from tests.support.client import send
from tests.support.environment import PATIENCE, made_up_key
from tests.support.provider import DROP, JSON, RESET, Provider, Reply, refusal
from tests.support.sockets import refusing_port, table_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for its older routes

SOUND = bytes(range(256)) * 40 + b"\r\n\r\ndata: [DONE]\n\n"
FILE = ("a b.wav", SOUND, "audio/wav")
USAGE = {"input_tokens": 4, "output_tokens": 6, "total_tokens": 10}


class AnyRoute(Provider):
    """Plays `replies` in turn, whatever is asked."""

    replies = ()

    def reply_to(self, call):
        self.calls.append(call)
        return self.replies[min(len(self.calls), len(self.replies)) - 1]


@pytest.fixture
def provider():
    with AnyRoute() as provider:
        yield provider


@pytest.fixture(params=["OpenAI", "AzureOpenAI"])
def sdk(request, chain):
    gateway, options = chain("openai", "responses"), {"api_key": "made-up", "max_retries": 0, "timeout": PATIENCE}
    if request.param == "OpenAI":
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", **options)
    else:
        client = openai.AzureOpenAI(azure_endpoint=gateway.url, api_version="2025-04-01-preview", **options)
    client.gateway = gateway
    return client


def completion(text, reason=None, index=0):
    return {
        "id": "c",
        "object": "text_completion",
        "choices": [{"index": index, "text": text, "finish_reason": reason}],
    }


def form_of(call):
    return Request.from_values(method="POST", data=call.body, content_type=call.headers["content-type"])


WHOLE = {  # by path: the call, and the provider's answer
    "/completions": (
        lambda sdk, **more: sdk.completions.create(model="m", prompt="a", **more),
        completion("b", "stop"),
    ),
    "/moderations": (lambda sdk: sdk.moderations.create(model="m", input="a"), {"id": "a", "results": []}),
    "/images/generations": (
        lambda sdk, **more: sdk.images.generate(model="m", prompt="a", **more),
        {"created": 1, "data": [{"b64_json": "AAAA"}], "usage": USAGE},
    ),
    "/images/edits": (
        lambda sdk, **more: sdk.images.edit(model="m", prompt="a", image=[FILE, FILE], **more),
        {"created": 1, "data": [{"b64_json": "AAAA"}]},
    ),
    "/audio/transcriptions": (
        lambda sdk, **more: sdk.audio.transcriptions.create(model="m", file=FILE, **more),
        {"text": "Hi", "usage": {"type": "duration", "seconds": 3}},
    ),
    "/audio/translations": (lambda sdk: sdk.audio.translations.create(model="m", file=FILE), {"text": "Hi"}),
}
STREAMS = {  # by path: an event with output, and the one that completes the answer
    "/completions": (completion("b"), completion("", "stop")),
    "/images/generations": ({"type": "image_generation.partial_image"}, {"type": "image_generation.completed"}),
    "/images/edits": ({"type": "image_edit.partial_image"}, {"type": "image_edit.completed", "usage": USAGE}),
    "/audio/transcriptions": ({"type": "transcript.text.delta", "delta": "Hi"}, {"type": "transcript.text.done"}),
}


@pytest.mark.parametrize("path", WHOLE)
def test_a_cut_body_moves_on_and_the_next_target_gets_the_whole_request(provider, sdk, path):
    call, answer = WHOLE[path]
    provider.replies = Reply(encode(answer)[:-3], content_type=JSON), Reply(encode(answer), content_type=JSON)
    assert call(sdk).model_dump(exclude_unset=True) == answer
    assert [each.path for each in provider.calls] == [f"/v1{path}"] * 2
    last = provider.calls[1]
    if last.headers.get_content_type() == JSON:
        assert last.json["model"] == "second"
    else:
        files = [(each.filename, each.read(), each.content_type) for _, each in form_of(last).files.items(multi=True)]
        assert form_of(last).form.getlist("model") == ["second"] and set(files) == {FILE}
    assert (sdk.gateway.record().ending, sdk.gateway.record().target) == ("clean", "b/second")


@pytest.mark.parametrize("path", WHOLE)
def test_the_sdk_raises_if_every_body_is_cut(provider, sdk, path):
    provider.replies = [Reply(encode(WHOLE[path][1])[:-3], content_type=JSON)]
    with pytest.raises(openai.InternalServerError):
        WHOLE[path][0](sdk)


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_passes_and_a_cut_one_raises(provider, sdk, path):
    output, last = map(frame, STREAMS[path])
    provider.replies = Reply(output, last, DONE), Reply(output)
    assert len(list(WHOLE[path][0](sdk, stream=True))) == 2 and sdk.gateway.record().ending == "clean"
    with pytest.raises(openai.APIError, match="before the answer was complete"):
        list(WHOLE[path][0](sdk, stream=True))


@pytest.mark.parametrize("path", [each for each in STREAMS if each != "/completions"])
def test_a_bare_done_does_not_make_media_whole(provider, sdk, path):
    provider.replies = [Reply(frame(STREAMS[path][0]), DONE)]
    with pytest.raises(openai.APIError):
        list(WHOLE[path][0](sdk, stream=True))


@pytest.mark.parametrize("path", STREAMS)
def test_a_provider_that_ignores_stream_still_gives_the_client_one(provider, sdk, path):
    provider.replies = [Reply(encode(WHOLE[path][1]), content_type=JSON)]
    *_, last = WHOLE[path][0](sdk, stream=True)
    assert getattr(last, "type", None) == STREAMS[path][1].get("type")
    assert sdk.gateway.record().repairs == ["json_instead_of_stream"]


def test_a_batch_of_prompts_is_not_complete_until_each_has_finished(provider, sdk):
    provider.replies = [Reply(frame(completion("a", "stop")))]
    with pytest.raises(openai.APIError):
        list(sdk.completions.create(model="m", prompt=["a", "b"], stream=True))


def test_speech_is_live_and_keeps_its_bytes_and_type(provider, sdk):
    heard = threading.Event()
    provider.replies = refusal("openai", 503), Reply(SOUND[:99], heard, SOUND[99:], content_type="audio/mpeg")
    with sdk.audio.speech.with_streaming_response.create(model="m", input="a", voice="b") as response:
        heard.set()
        assert (response.read(), response.headers["content-type"]) == (SOUND, "audio/mpeg")
    assert "stream" not in provider.calls[1].json and sdk.gateway.record().ending == "clean"


@pytest.mark.parametrize("cut", [DROP, RESET])
def test_cut_speech_breaks_the_clients_connection(provider, serve, cut):
    provider.replies = [Reply(SOUND, 0.05, cut, content_type="audio/mpeg")]
    gateway = serve({"providers": {"p": provider.table("openai")}})
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="made-up", max_retries=0)
    with pytest.raises(openai.APIConnectionError):
        client.audio.speech.create(model="m", input="a", voice="b")
    assert "ending=failed" in gateway.wait_for_log("ending=") and "Traceback" not in gateway.log


def test_slow_speech_gets_no_keep_alive_and_a_page_is_not_served_as_one(provider, single):
    provider.replies = [Reply(b"<svg>", 0.1, b"</svg>", before=0.1, content_type="text/html")]
    response = send(single(keepalive=0.02).url + "/v1/audio/speech", {"model": "m"})
    assert (response.body, response.headers["content-type"]) == (b"<svg></svg>", "application/octet-stream")


@pytest.mark.parametrize(
    "reply",
    [
        Reply(),
        Reply(answers.error_body("openai"), content_type=JSON),
        Reply(b"<html>"),
        Reply(b'{"detail":', 0.02, b'"No"}'),
    ],
)
def test_no_audio_or_an_error_in_its_place_is_an_http_error(provider, single, reply):
    provider.replies = [reply]
    assert send(single().url + "/v1/audio/speech", {"model": "m"}).status >= 500


@pytest.mark.parametrize("text", ["[music] Hello.\n", ""])
def test_a_plain_transcript_passes_and_a_cut_one_raises(provider, sdk, text):
    provider.replies = Reply(text.encode(), content_type="text/plain"), Reply(b"Hel", DROP, content_type="text/plain")
    assert sdk.audio.transcriptions.create(model="m", file=FILE, response_format="text") == text
    with pytest.raises(openai.InternalServerError):
        sdk.audio.transcriptions.create(model="m", file=FILE, response_format="text")


def test_rerank_has_its_tokens_recorded(provider, single):
    provider.replies = [Reply(encode({"results": [], "usage": {"total_tokens": 9}}), content_type=JSON)]
    gateway = single()
    assert send(gateway.url + "/v1/rerank", {"model": "m", "query": "a"}).json["results"] == []
    assert (gateway.record().operation, gateway.record().tokens.input) == ("rerank", 9)


def test_a_provider_without_these_routes_is_named(provider, single):
    response = send(single("anthropic").url + "/v1/rerank", {"model": "m"})
    assert response.status == 400 and "anthropic" in response.json["error"]["message"] and not provider.calls


def test_a_keys_models_hold_for_an_upload(provider, embed):
    gateway = embed({"p": provider.table("openai")}, keys={"team": {"key_env": "TEAM_KEY", "models": ["cheap"]}})
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=made_up_key("TEAM_KEY"), max_retries=0)
    with pytest.raises(openai.PermissionDeniedError):
        client.audio.transcriptions.create(model="dear", file=FILE)
    assert not provider.calls


@pytest.mark.parametrize("body", [b"", b'--b\r\ncontent-disposition: form-data; name="model"\r\n\r\nm', b"--b\r\n\r\n"])
def test_a_broken_form_is_named(single, body):
    response = send(
        single().url + "/v1/images/edits", body, headers={"content-type": "multipart/form-data; boundary=b"}
    )
    assert response.status == 400 and "multipart" in response.json["error"]["message"]


def test_an_upload_is_not_held_in_memory(embed):
    """Its provider cannot be reached, so all the memory that is used is the gateway's."""
    size, head = 40 << 20, b'--b\r\ncontent-disposition: form-data; name="%b"%b\r\n\r\n'
    opening = head % (b"model", b"") + b"m\r\n" + head % (b"file", b'; filename="a"')
    pieces = [opening, *[b"x" * (1 << 20)] * (size >> 20), b"\r\n--b--\r\n"]
    with refusing_port() as port:
        connection = http.client.HTTPConnection(embed({"p": table_for(port)}).url.removeprefix("http://"))
        headers = {"content-type": "multipart/form-data; boundary=b", "content-length": sum(map(len, pieces))}
        tracemalloc.start()
        try:
            connection.request("POST", "/v1/audio/transcriptions", pieces, headers)
            assert connection.getresponse().status == 502
            assert tracemalloc.get_traced_memory()[1] < size / 2
        finally:
            tracemalloc.stop()
            connection.close()
