"""The public suite llm-comply, on every translated pair. docs/code.md says how to run this."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from tests.support import answers
from tests.support.environment import clean_environment
from tests.support.provider import answering
from tests.translate.rig import CROSS

PROGRAM = os.environ.get("SSEPROXY_TEST_COMPLY")
SUITES = {  # the suite's name, the base path, and a model for which it skips no test
    "openai": ("openai-chat", "/v1", "gpt-5"),
    "responses": ("open-responses", "/v1", "gpt-5"),
    "anthropic": ("anthropic", "/v1", "claude-sonnet-4-5"),
    "gemini": ("google-genai", "", "gemini-3-flash"),
}

pytestmark = pytest.mark.skipif(not PROGRAM, reason="set SSEPROXY_TEST_COMPLY to the llm-comply command")


def model(call):
    """It reasons only when asked: the suite does not know OpenAI's names for the events of a streamed summary."""
    answer = answers.THOUGHT if b"Show your reasoning" in call.body else answers.TEXT
    if call.json.get("tools"):
        answer = replace(answer, calls=(answers.Call("call_one", "get_weather", {"location": "Oslo"}),), stop="calls")
    return answering(answer)(call)


@pytest.mark.parametrize(("client", "upstream"), CROSS)
def test_a_translated_pair_conforms(embed, provider, tmp_path, client, upstream):
    provider.script("m", model)
    gateway = embed({"p": provider.table(upstream)}, {"*": ["p/m"]})
    suite, path, name = SUITES[client]
    command = [PROGRAM, "--format", suite, "-u", gateway.url + path, "-k", "made-up", "-m", name, "--json"]
    done = subprocess.run(command, capture_output=True, env=clean_environment(tmp_path), timeout=120)
    results = json.loads(done.stdout)["results"]
    faults = {each["id"]: each for each in results if each["status"] != "passed"}
    assert len(results) >= 9
    assert not faults, json.dumps(faults)
