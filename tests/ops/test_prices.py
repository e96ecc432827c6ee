"""A cost is what the provider says or what genai-prices works out, and otherwise unknown."""

import random
import sys
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from msgspec.structs import replace

from sseproxy.accounting.prices import MAX_CACHED, Prices, _find_model
from sseproxy.core.record import Attempt, Billing, Tokens
from tests.ops.samples import config, record, stored
from tests.translate.rig import candidate, completion, message, response, through

CACHED = Tokens(input=1000, output=100, cached=600, cache_write=300, reasoning=40)
NOW = datetime(2026, 12, 1, tzinfo=UTC).timestamp()


def costs(attempts, at=None, **settings):
    prices = Prices(config(False, **settings))
    return [prices.cost_of(attempt, when) for attempt, when in zip(attempts, at or [NOW] * len(attempts), strict=True)]


def test_list_prices_agree_with_the_price_package():
    chance, attempts, times, expected = random.Random(1), [], [], []
    vendors = [each for each in get_snapshot().providers if each.id in ("anthropic", "deepseek", "google", "openai")]
    models = [(vendor.id, model.id) for vendor in vendors for model in vendor.models if model.is_match(model.id)]
    by_length_or_hour = [
        ("anthropic", "claude-sonnet-4-5"),
        ("google", "gemini-2.5-pro"),
        ("deepseek", "deepseek-chat"),
    ]
    for vendor, model in chance.sample(models, 40) + by_length_or_hour * 12:
        prompt = chance.choice([5000, 200_000, 200_001, 272_001])
        tokens = Tokens(input=prompt, output=900, cached=600, cache_write=300, reasoning=50)
        parts = "cache_write_1h_tokens web_searches storage_searches output_image_tokens output_audio_tokens"
        units = {unit: chance.randrange(100) for unit in parts.split()}
        units |= {"input_audio_tokens": 99, "cache_audio_read_tokens": 9}
        units |= {"input_image_tokens": 77, "cache_image_read_tokens": 7}
        terms = chance.choice([{}, {"service_tier": "flex"}, {"service_tier": "priority"}, {"speed": "fast"}])
        day = chance.choice([(2025, 10, 1), (2026, 12, 1)])
        when = datetime(*day, chance.choice([0, 16]), chance.choice([29, 30]), tzinfo=UTC)
        counts = {"cache_read_tokens": 600, "cache_write_tokens": 300, "output_reasoning_tokens": 50}
        usage = genai_prices.Usage(input_tokens=prompt, output_tokens=900, **counts, **units)
        listed = genai_prices.calc_price(
            usage, model, provider_id=vendor, genai_request_timestamp=when, price_context=terms
        )
        if listed.model_price.input_mtok is not None:
            billing = Billing(terms=terms, units=units)
            attempts.append(Attempt(provider=vendor, model=model, tokens=tokens, billing=billing))
            times.append(when.timestamp())
            expected.append(float(listed.total_price))
    assert len(expected) > 60 and costs(attempts, times) == pytest.approx(expected)


def claude(**usage):
    reply = message({"type": "text", "text": "So."}, **{"input_tokens": 0, "output_tokens": 0} | usage)
    return "anthropic", "anthropic", "claude-opus-4-8", reply


def chat(asked="gpt-5.5", usage=(), **fields):
    counts = {"prompt_tokens": 100_000, "completion_tokens": 0} | dict(usage)
    return "openai", "openai", asked, completion(content="So.", usage=counts) | fields


def gemini(model, queries=(), **usage):
    reply = candidate({"text": "So."}, usageMetadata={"promptTokenCount": 1000} | usage, modelVersion=model)
    reply["candidates"][0]["groundingMetadata"] = {"webSearchQueries": list(queries)}
    return "google", "gemini", f"models/{model}", reply


def iteration(kind, **fields):
    return {"type": kind, "input_tokens": 100_000, "output_tokens": 0, **fields}


HOUR = {"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}
IMAGE = {"candidatesTokenCount": 1000, "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1000}]}
SEARCHES = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "search", "open_page")]
REPLIES = {
    "the one-hour cache": (claude(**HOUR), 1),
    "fast mode": (claude(input_tokens=100_000, speed="fast"), 1),
    "a compaction": (claude(input_tokens=100_000, iterations=[iteration("compaction"), iteration("message")]), 1),
    "an advisor": (claude(iterations=[iteration("advisor_message", model="claude-haiku-4-5")]), 0.1),
    "an advisor without a price": (claude(iterations=[iteration("advisor_message", model="unheard-of")]), None),
    "a fallback": (
        claude(input_tokens=10**5, iterations=[iteration("fallback_message", model="claude-haiku-4-5")]),
        0.1,
    ),
    "Claude's searches": (claude(server_tool_use={"web_search_requests": 3}), 0.03),
    "the standard tier": (chat(service_tier="default"), 0.5),
    "priority": (chat(service_tier="priority"), 1.25),
    "flex": (chat(service_tier="flex"), 0.25),
    "a deployment's name": (chat("production", model="gpt-5.5"), 0.5),
    "reasoning in the total alone": (chat(usage={"completion_tokens": 1, "total_tokens": 110_000}), 0.8),
    "OpenRouter's cost": (chat(usage={"cost": 3.25, "cost_details": {"upstream_inference_cost": 3.25}}), 3.25),
    "with an own key": (chat(usage={"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}), 3),
    "a free answer": (chat(usage={"cost": 0}), 0),
    "Perplexity's cost": (chat("unheard-of", usage={"cost": {"total_cost": 0.005}}), 0.005),
    "xAI's cost": (chat(usage={"cost_in_usd_ticks": 37_756_000}), 0.0037756),
    "a cost below zero": (chat(usage={"cost": -1}), 0.5),
    "OpenAI's searches": (("openai", "responses", "gpt-5.5", response(*SEARCHES, usage={"input_tokens": 1000})), 0.025),
    "an image": (gemini("gemini-3-pro-image-preview", **IMAGE), 0.122),
    "a fee for each query": (gemini("gemini-3.5-flash", "ab"), 0.0015 + 2 * 0.014),
    "one fee for all queries": (gemini("gemini-2.5-flash", "ab"), 0.0003 + 0.035),
}


@pytest.mark.parametrize("stream", [False, True])
def test_all_that_a_reply_says_about_its_price_counts(stream):
    attempts = []
    for (vendor, format, model, reply), _ in REPLIES.values():
        if stream:
            fields = {"stream_options": {"include_usage": True}} if format == "openai" else {}
            reply = through(format, format, fields, reply, stream=True).body
        [attempt] = through(format, format, reply=reply, stream=stream).record.attempts
        attempts.append(replace(attempt, provider=vendor, model=model))
    expected = {name: usd for name, (_, usd) in REPLIES.items()}
    assert dict(zip(REPLIES, costs(attempts), strict=True)) == pytest.approx(expected)


def test_a_compactions_tokens_are_recorded_but_not_added_to_the_clients_usage():
    trip = through("anthropic", "anthropic", reply=REPLIES["a compaction"][0][3], stream=True)
    assert (trip.record.tokens.input, trip.result.usage.input) == (200_000, 100_000)


def test_a_model_that_is_not_priced_by_tokens_needs_its_own_unit():
    heard = Attempt(provider="openai", model="whisper-1", tokens=CACHED)
    seconds = Billing(units={"audio_seconds": 60, "input_audio_seconds": 60})
    assert costs([heard, replace(heard, tokens=None, billing=seconds)]) == [None, pytest.approx(0.006)]


def test_a_model_that_is_not_listed_is_unknown():
    assert costs([Attempt(provider="openai", model="no-such-model", tokens=CACHED)]) == [None]


def test_names_that_clients_choose_fill_no_cache():
    def remembered():
        return sum(len(each) for each in vars(get_snapshot()).values() if isinstance(each, dict | set))

    prices, before = Prices(config(False)), remembered()
    for number in range(MAX_CACHED + 50):
        prices.cost_of(Attempt(provider="anthropic", model=f"claude-haiku-4-5-{number}", tokens=CACHED), NOW)
    prices.cost_of(Attempt(provider="anthropic", model="x" * 10**6, tokens=CACHED), NOW)
    assert remembered() == before and _find_model.cache_info().currsize == MAX_CACHED
    assert sum(len(model) for _, model in prices._price_by_target) < MAX_CACHED * 30


@pytest.mark.parametrize(("audio", "usd"), [(100, 90 + 18 + 100 + 250), (900, 900 + 30 + 250), (5000, 300 + 250)])
def test_parts_that_exceed_their_whole_still_have_a_price(audio, usd):
    tokens, billing = Tokens(input=1000, cached=600, output=100), Billing(units={"input_audio_tokens": audio})
    attempt = Attempt(provider="google", model="gemini-2.5-flash", tokens=tokens, billing=billing)
    assert costs([attempt], [datetime(2026, 1, 1, tzinfo=UTC).timestamp()]) == [pytest.approx(usd / 1e6)]


def test_an_override_beats_the_list_and_a_name_beats_a_pattern():
    overrides = {
        "openai/*": {"input": 1, "output": 2},
        "openai/gpt-5": {"input": 10, "output": 20, "cached": 1, "cache_write": 12},
    }
    attempts = [Attempt(provider="openai", model=name, tokens=CACHED) for name in ("gpt-5", "gpt-4o")]
    assert costs(attempts, prices=overrides) == [(100 * 10 + 600 + 300 * 12 + 100 * 20) / 1e6, (1000 + 100 * 2) / 1e6]


@pytest.mark.parametrize("configured", ["unpriced/m", "unpriced/models/m"])
def test_a_name_under_models_has_the_same_price(configured):
    attempts = [Attempt(provider="unpriced", model=name, tokens=CACHED) for name in ("m", "models/m")]
    assert costs(attempts, prices={configured: {"input": 1, "output": 0}}) == [0.001, 0.001]


@pytest.mark.parametrize(
    ("fields", "usd"),
    [
        ({"provider": "unpriced", "tokens": CACHED}, None),
        ({"ending": "clean"}, None),
        ({"ending": "abandoned"}, None),
        ({"ending": "failed", "estimate": CACHED}, None),
        ({"ending": "failed"}, 0),
    ],
    ids=str,
)
def test_a_cost_is_zero_only_if_nothing_was_generated(fields, usd):
    assert costs([Attempt(**{"provider": "paid", "model": "m"} | fields)]) == [usd]


def test_a_failed_look_up_loses_no_row(operations, file, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    ops = operations(file)
    ops.record(record("gpt-5", "openai"))
    ops.close()
    assert [each.usd for each in stored(file)] == [None]
    assert "could not be priced" in caplog.text


@pytest.mark.parametrize(("profile", "usd"), [("global", 0.5), ("us", 0.55)])
def test_bedrock_is_priced_by_the_profile_that_was_asked_for(profile, usd):
    settings = config(False)
    settings.providers["aws"] = replace(settings.providers["openai"], pricing="aws")
    model, reply = f"{profile}.anthropic.claude-opus-4-8", Billing(model="claude-opus-4-8")
    attempt = Attempt(provider="aws", model=model, tokens=Tokens(input=100_000), billing=reply)
    assert Prices(settings).cost_of(attempt, NOW) == pytest.approx(usd)
