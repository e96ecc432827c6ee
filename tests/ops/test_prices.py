import sys
from datetime import UTC, datetime

import genai_prices
import pytest

from sseproxy.core.record import Tokens
from sseproxy.ops.prices import NotLookedUp, Prices
from tests.ops.samples import config, record, row, stored

CACHED = Tokens(input=1000, output=100, cached=600, cache_write=300, reasoning=40)


def test_list_prices_agree_with_the_price_package(operations, file):
    models = [("anthropic", "claude-sonnet-4-5"), ("google", "gemini-2.5-pro"), ("deepseek", "deepseek-chat")]
    records = [
        record(
            model,
            vendor,
            started_at=datetime(2025, 10, 1, hour, minute, tzinfo=UTC).timestamp(),
            tokens=Tokens(input=prompt, output=100, cached=600, cache_write=300),
        )
        for vendor, model in models
        for prompt in (1000, 200_000, 200_001)
        for hour, minute in ((0, 29), (0, 30), (16, 29), (16, 30))
    ]
    ops = operations(file)
    for each in records:
        ops.record(each)
    ops.close()
    rows = stored(file)
    assert len(rows) == len(records)
    for each in rows:
        usage = genai_prices.Usage(
            input_tokens=each.input_tokens, output_tokens=100, cache_read_tokens=600, cache_write_tokens=300
        )
        when = datetime.fromtimestamp(each.started_at, UTC)
        listed = genai_prices.calc_price(usage, each.model, provider_id=each.provider, genai_request_timestamp=when)
        assert each.usd == pytest.approx(float(listed.total_price))


def test_a_model_that_is_not_listed_is_unknown_and_looked_up_once():
    prices, unlisted = Prices(config(False)), row("no-such-model", "openai")
    with pytest.raises(NotLookedUp):
        prices.cost(unlisted)
    assert prices.look_up()
    assert prices.cost(unlisted) is None
    assert not prices.look_up()


def test_an_override_beats_the_list_and_a_name_beats_a_pattern():
    overrides = {
        "openai/*": {"input": 1, "output": 2},
        "openai/gpt-5": {"input": 10, "output": 20, "cached": 1, "cache_write": 12},
    }
    prices = Prices(config(False, prices=overrides))
    assert prices.cost(row("gpt-5", "openai", tokens=CACHED)) == (100 * 10 + 600 + 300 * 12 + 100 * 20) / 1e6
    assert prices.cost(row("gpt-4o", "openai", tokens=CACHED)) == (1000 + 100 * 2) / 1e6


@pytest.mark.parametrize(
    ("fields", "usd"),
    [
        ({"provider": "unpriced"}, None),
        ({"tokens": None}, None),
        ({"tokens": None, "ending": "abandoned", "first_output_seconds": None}, None),
        ({"tokens": None, "ending": "failed"}, None),
        ({"tokens": None, "ending": "failed", "first_output_seconds": None}, 0),
        ({"attempts": [], "local": True}, 0),
        ({"operation": "count"}, 0),
    ],
    ids=str,
)
def test_a_cost_is_zero_only_if_nothing_was_generated(fields, usd):
    assert Prices(config(False)).cost(row(**fields)) == usd


def test_a_failed_look_up_loses_no_row(operations, file, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", str(file.with_name("no-python")))
    ops = operations(file)
    ops.record(record("gpt-5", "openai"))
    ops.close()
    assert [each.usd for each in stored(file)] == [None]
    assert "List prices could not be read" in caplog.text
