"""Weights, overflow targets, selectors and each provider's own time-outs."""

from collections import Counter

import pytest
from msgspec import Raw

from sseproxy import Config, ConfigError
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.routing.router import Router
from tests.support import answers
from tests.support.client import ask
from tests.support.provider import HANG, Reply, refusal

TOO_LONG = refusal("openai", 400, "This model's maximum context length is 8192 tokens")


def config(model):
    return Config.from_dict({"providers": {"ollama": {}}, "models": {"m": model}})


def orders(router, *later_turns):
    histories = ([{"role": "user", "content": f"Topic {number}"}, *later_turns] for number in range(2000))
    return [
        [each.model for each in router.route("m", Raw(answers.encode(history)), "generate").targets]
        for history in histories
    ]


def test_conversations_are_spread_by_weight_stay_put_and_move_only_when_their_target_cools():
    cooldowns = Cooldowns()
    router = Router(config({"targets": [f"ollama/{name}" for name in "zabc"], "weights": [0, 6, 3, 1]}), cooldowns)
    before = orders(router)
    shares = Counter(order[0] for order in before)
    assert [shares[name] / 2000 for name in "abc"] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert {order[-1] for order in before} == {"z"}
    assert orders(router, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "More."}) == before
    cooldowns.failed("ollama/b##generate", 1000)
    assert orders(router) == [[*(name for name in order if name != "b"), "b"] for order in before]


def test_requests_that_are_no_conversation_are_spread_too():
    router = Router(config({"targets": ["ollama/a", "ollama/b"], "weights": [1, 1]}), Cooldowns())
    assert {router.route("m", None, "generate").targets[0].model for _ in range(100)} == {"a", "b"}


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"targets": ["ollama/a"], "weights": [1, 2]}, "models.m.weights"),
        ({"targets": ["ollama/a"], "weights": [0]}, "models.m.weights"),
        ({"targets": ["ollama/a"], "weights": [-1]}, "models.m.weights"),
        ({"targets": ["ollama/a"], "overflow": ["nobody/a"]}, "models.m.overflow"),
        ({"targets": ["ollama/a"], "on_cut": "resume"}, "models.m.on_cut"),
        ({"targets": ["ollama/a"], "weight": [1]}, "did you mean weights"),
        ({"weights": [1]}, "models.m.targets"),
    ],
)
def test_a_wrong_table_is_named(table, named):
    with pytest.raises(ConfigError, match=named):
        config(table)


def test_a_long_prompt_goes_to_the_overflow_targets_and_cools_nothing(provider, embed):
    provider.script("small", TOO_LONG)
    provider.script("medium", refusal("openai", 503))
    model = {"targets": ["p/small", "p/other"], "overflow": ["p/medium", "p/large"]}
    gateway = embed({"p": provider.table("openai")}, {"m": model})
    assert ask(gateway.url, "anthropic", stream=True).read().text == answers.TEXT.text
    provider.script("large", TOO_LONG)
    assert "prompt is too long" in ask(gateway.url, "anthropic").read().error
    assert [call.model for call in provider.calls][:4] == ["small", "medium", "large", "small"]
    assert "other" not in [call.model for call in provider.calls]


def test_a_provider_has_its_own_time_outs(provider, embed):
    provider.script("first", Reply(before=HANG))
    provider.script("second", Reply(*answers.stream("openai").cut, HANG))
    providers = {
        "a": provider.table("openai", first_output_timeout=0.1),
        "b": provider.table("openai", idle_timeout=0.1),
    }
    gateway = embed(providers, {"m": ["a/first", "b/second"]})
    assert "idle_timeout" in ask(gateway.url, "openai", stream=True).read().error
    assert "first_output_timeout" in gateway.record().attempts[0].error
