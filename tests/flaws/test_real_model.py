"""A small real model is asked for JSON and for a forced call, in words only. Runs only on request:

SSEPROXY_TEST_GGUF=model.gguf pytest -s tests/flaws/test_real_model.py    # with llama-server on the PATH
"""

import json

import pytest

from tests.engine.resume.test_real_model import llama, pytestmark  # noqa: F401
from tests.support.client import ask
from tests.support.questions import TOOLS

ROUNDS = 50
DEMANDS = {
    "JSON": {"output_config": {"format": {"type": "json_schema", "schema": TOOLS["weather"]}}},
    "forced tool": {"tools": True, "tool_choice": {"type": "tool", "name": "weather"}},
}
IN_WORDS = {
    "drop_fields": ["response_format"],
    "profiles": {"*": {"output_schema": "no", "forced_tools": "no"}},
}


@pytest.mark.parametrize("demand", DEMANDS)
def test_no_flawed_answer_reaches_a_translated_client_as_a_success(embed, demand):
    with llama() as (_, table):
        gateway = embed({"p": table | IN_WORDS | {"extra_body": {"cache_prompt": True}}})
        fields = DEMANDS[demand] | {"prompt": "Which city is Norway's capital?", "max_tokens": 60, "temperature": 0.8}
        results = [ask(gateway.url, "anthropic", **fields).read() for _ in range(ROUNDS)]
    records = [gateway.record(number + 1) for number in range(ROUNDS)]
    for result in results:
        if not result.error and result.stop != "length":
            assert result.calls or isinstance(json.loads(result.text)["city"], str)
    flawed = [record for record in records if record.attempts[0].flaw]
    saved = sum(
        each.stop in ("end", "calls") for each, record in zip(results, records, strict=True) if record in flawed
    )
    at_limit, errors = sum(each.stop == "length" for each in results), sum(bool(each.error) for each in results)
    print(f"\n{demand}: {len(flawed)} of {ROUNDS} flawed, {saved} saved, {errors} errors, {at_limit} at the limit")
