"""No call that a provider may bill is free for a budget."""

import io
import json
import struct
import wave
from base64 import b64decode, b64encode
from contextlib import ExitStack, closing
from random import Random

import pytest
from werkzeug.test import Client

import sseproxy
from sseproxy.core.errors import ConfigError
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import ClientRequest, fields_of
from sseproxy.formats.registry import FORMATS
from sseproxy.operations.operation import Operation
from sseproxy.operations.registry import OPERATIONS
from sseproxy.operations.tariffs import Progress
from sseproxy.translate.estimate import PER_ATTACHMENT, prompt_tokens
from tests.operations.test_other_routes import provider as provider
from tests.support import answers
from tests.support.environment import made_up_key
from tests.support.provider import HANG, JSON, Reply, refusal
from tests.support.questions import question

CHAT, IMAGES = "/v1/chat/completions", "/v1/images/generations"
PICTURE = {"created": 1, "data": [{"b64_json": "AAAA"}]}
NOISE = Random(1).randbytes(600_000)
PNG = b"\x89PNG\r\n\x1a\n" + NOISE


def whole(body):
    return Reply(answers.encode(body), content_type=JSON)


def chat(prompt_tokens, completion_tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return whole(json.loads(answers.body("openai", answers.TEXT)) | {"usage": usage})


class Budgeted:
    def __init__(self, tables):
        self.records = []
        self.gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_complete=self.records.append)

    def open(self, path, **request):
        return Client(self.gateway).post(path, headers={"x-api-key": made_up_key("TEAM_KEY")}, **request)

    def post(self, path, body=None, **request):
        with self.open(path, **request or {"json": {"model": "m"} | body}) as response:
            response.get_data()
        return response

    @property
    def last(self):
        return self.records[-1]


@pytest.fixture
def start(provider, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", made_up_key("TEAM_KEY"))

    def make(*replies, format="openai", price=None, usd=100, server=(), **settings):
        provider.replies = replies
        tables = {
            "server": dict(server),
            "providers": {"p": provider.table(format) | settings},
            "keys": {"team": {"key_env": "TEAM_KEY", "usd_per_day": usd}},
            "prices": {"p/*": price} if price else {},
        }
        made = Budgeted(tables)
        stack.enter_context(closing(made.gateway))
        return made

    with ExitStack() as stack:
        yield make


def test_an_operation_needs_a_tariff_and_only_those_that_make_nothing_are_free():
    with pytest.raises(TypeError, match="tariff"):
        Operation("new")
    assert all(each.is_billed for each in OPERATIONS.values() if each.names_model and each.name != "count")


def test_a_model_with_no_price_is_charged_and_the_refusal_says_so(start):
    gateway = start(chat(100_000, 10_000), usd=2)
    assert gateway.post(CHAT, question("openai")).status_code == 200
    assert (gateway.last.usd, gateway.last.charged_usd) == (None, 2.25)
    refused = gateway.post(CHAT, question("openai"))
    assert (refused.status_code, refused.headers["x-should-retry"]) == (429, "false")
    assert "[prices]" in refused.text and "$2.25" in refused.text


def test_a_budget_spent_at_known_prices_does_not_blame_the_unknown(start):
    gateway = start(chat(1_000_000, 0), usd=2, price={"input": 3, "output": 0, "per_request": 0.5})
    gateway.post(CHAT, question("openai"))
    assert gateway.last.usd == gateway.last.charged_usd == 3.5
    refused = gateway.post(CHAT, question("openai"))
    assert refused.status_code == 429 and "prices" not in refused.text


@pytest.mark.parametrize("preset", ["ollama", "vllm", "llamacpp"])
def test_a_local_server_is_free_unless_it_has_a_price(start, preset):
    for price, usd in (None, 0), ({"input": 1, "output": 1}, 1):
        gateway = start(chat(1_000_000, 0), preset=preset, price=price)
        gateway.post(CHAT, question("openai"))
        assert gateway.last.usd == gateway.last.charged_usd == usd


@pytest.mark.parametrize(
    ("settings", "usd", "charged"),
    [
        ({}, None, 0.75),
        ({"server": {"unpriced": {"input": 1}}}, None, 0.75),
        ({"price": {"per_request": 0.5}}, 1.5, 1.5),
        ({"price": {"input": 0, "output": 100}}, None, 1.872),
    ],
)
def test_each_picture_is_charged(start, settings, usd, charged):
    gateway = start(whole(PICTURE), **settings)
    gateway.post(IMAGES, {"prompt": "a", "n": 3})
    assert (gateway.last.usd, gateway.last.tokens, gateway.last.charged_usd) == (usd, None, pytest.approx(charged))


@pytest.mark.parametrize(("words", "charged"), [(1, 0.25), (100_000, 1.5)])
def test_a_rerank_with_no_price_and_no_tokens_pays_for_the_call_or_its_long_prompt(start, words, charged):
    gateway = start(whole({"results": []}))
    gateway.post("/v1/rerank", {"query": "a", "documents": ["word" * words]})
    assert gateway.last.charged_usd == pytest.approx(charged, rel=0.01)


def test_absurd_numbers_are_still_charged(start):
    gateway = start(whole(PICTURE))
    assert gateway.post(IMAGES, {"prompt": "a", "n": 10**18}).status_code == 200
    assert gateway.last.charged_usd == 0.25 * 10**6


def test_a_refused_call_pays_no_fee(start):
    gateway = start(refusal("openai", 400), price={"per_request": 0.5})
    gateway.post(IMAGES, {"prompt": "a"})
    assert gateway.last.usd == gateway.last.charged_usd == 0


@pytest.mark.parametrize("price", [{"input": 1}, {"input": 1, "per_request": 1}, {"cached": 1, "per_request": 1}])
def test_a_forgotten_price_is_an_error(start, price):
    with pytest.raises(ConfigError, match="put: missing"):
        start(price=price)


def test_a_picture_in_progress_holds_the_budget_and_a_partial_one_is_charged_in_full(start):
    partial = answers.frame({"type": "image_generation.partial_image", "b64_json": "AAAA"})
    gateway = start(Reply(partial, HANG), usd=0.2, price={"input": 0, "output": 40})
    with gateway.open(IMAGES, json={"model": "m", "prompt": "a", "stream": True}):
        assert "have reserved" in gateway.post(IMAGES, {"prompt": "a"}).text
    assert gateway.last.charged_usd == pytest.approx(6240 * 40 / 1e6)


def test_speech_is_charged_by_its_characters(start):
    gateway = start(Reply(b"sound", content_type="audio/mpeg"), pricing="openai")
    gateway.post("/v1/audio/speech", {"model": "tts-1", "input": "é" * 4000, "voice": "a"})
    assert (gateway.last.usd, gateway.last.charged_usd) == (None, pytest.approx(0.06))


def recording(seconds):
    with wave.open(audio := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(32000 * seconds))
    return audio.getvalue()


@pytest.mark.parametrize("path", ["transcriptions", "translations"])
@pytest.mark.parametrize(
    ("audio", "transcript"), [(recording(60), b"a"), (NOISE[:480_000], b"a"), (b"tiny", b"word " * 180)], ids=range(3)
)
def test_a_transcript_as_text_is_charged_for_its_minute(start, path, audio, transcript):
    gateway = start(Reply(transcript, content_type="text/plain"), pricing="openai")
    form = {"model": "whisper-1", "response_format": "text", "file": (io.BytesIO(audio), "a")}
    assert gateway.post(f"/v1/audio/{path}", data=form).data == transcript
    assert gateway.last.charged_usd == pytest.approx(0.006, rel=0.02)


def test_zeros_are_no_report(start):
    gateway = start(chat(0, 0), price={"input": 1e6, "output": 0})
    gateway.post(CHAT, question("openai") | {"messages": [{"role": "user", "content": "word" * 1000}]})
    assert gateway.last.usd is None and 1000 < gateway.last.charged_usd < 1100


@pytest.mark.parametrize("usage", [None, {"input_tokens": 0, "output_tokens": 0}])
def test_work_that_is_still_to_be_done_is_charged_its_reservation(usage):
    asked = ClientRequest(fields=fields_of(b'{"background": true, "max_output_tokens": 50000}', "body"))
    charged = OPERATIONS["generate"].estimator(asked, FORMATS["responses"], b"word" * 10, None)
    queued = Progress(usage and Tokens(), None, is_finished=True, may_be_billed=True, events=0, size=300)
    assert charged(queued).tokens == Tokens(input=10, output=50_000)
    assert charged(queued._replace(reported=Tokens(input=9, output=9))).tokens is None
    assert charged(queued._replace(may_be_billed=False)).tokens is None


def test_the_batches_before_a_failed_one_are_charged(start):
    batch = whole({"embeddings": [{"values": [1.0]}] * 100, "usageMetadata": {"promptTokenCount": 700}})
    gateway = start(batch, batch, refusal("gemini", 400), format="gemini", price={"input": 1e6, "output": 0})
    assert gateway.post("/v1/embeddings", {"input": ["a"] * 201}).status_code == 400
    assert (gateway.last.tokens, gateway.last.charged_usd) == (None, 1400)


def test_floats_become_the_base64_that_was_asked_for(start):
    gateway = start(
        whole({"data": [{"embedding": [0.5, -1]}, {"embedding": "AAAAAA=="}], "usage": {"prompt_tokens": 2}})
    )
    first, second = gateway.post("/v1/embeddings", {"input": ["a", "b"], "encoding_format": "base64"}).json["data"]
    assert (struct.unpack("<2f", b64decode(first["embedding"])), second["embedding"]) == ((0.5, -1), "AAAAAA==")
    assert gateway.last.tokens.input == 2
    assert gateway.post("/v1/embeddings", {"input": ["a", "b"]}).json["data"][0]["embedding"] == [0.5, -1]


@pytest.mark.parametrize("vector", [["a"], [1e300], [[1.0]]])
def test_a_vector_that_cannot_be_encoded_is_the_providers_fault(start, vector):
    gateway = start(whole({"data": [{"embedding": vector}]}))
    assert gateway.post("/v1/embeddings", {"input": "a", "encoding_format": "base64"}).status_code == 502


def url(content, kind="image/png"):
    return f"data:{kind};base64,{b64encode(content).decode()}"


@pytest.mark.parametrize(
    "part",
    [
        {"text": "some words " * 50_000},
        {"text": b64encode(NOISE).decode()},
        {"text": url(PNG)},
        {"text": json.dumps({"url": url(PNG)})},
        {"file_data": url(b"some words " * 50_000, "image/png")},
    ],
    ids=["words", "base64", "a picture's address", "JSON in text", "a file of text"],
)
def test_text_counts_by_its_size_whatever_it_looks_like(part):
    body = json.dumps([part]).encode()
    assert prompt_tokens(body) == len(body) // 4


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        ({"url": url(PNG)}, PER_ATTACHMENT),
        ({"data": b64encode(b"\xff\xd8\xff\xe0" + NOISE).decode()}, PER_ATTACHMENT),
        ({"bytes": b64encode(b"RIFF1234WEBP" + NOISE).decode()}, PER_ATTACHMENT),
        ({"data": b64encode(b"RIFF1234WAVE" + NOISE).decode()}, 1600),
        ({"file_data": url(b"%PDF-1.7" + NOISE, "application/pdf")}, 16_000),
    ],
    ids=["PNG", "JPEG", "WebP", "WAV", "PDF"],
)
def test_a_file_counts_by_its_kind(part, tokens):
    for slash in b"/", b"\\/":
        body = json.dumps([part, part]).encode().replace(b"/", slash)
        assert prompt_tokens(body) == pytest.approx(2 * tokens, rel=0.03)
