"""What the tests of stored responses share."""

from functools import cache

import openai

from tests.support.environment import made_up_key

TRANSLATED = ("openai", "anthropic", "gemini")
TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("weather", "clock")]
TWO_KEYS = {"team": {"key_env": "TEAM_KEY"}, "other": {"key_env": "ADMIN_KEY"}}


def sdk(gateway, key="TEAM_KEY"):
    return _client().with_options(base_url=f"{gateway.url}/v1", api_key=made_up_key(key)).responses


@cache  # each new one would load the system's certificates
def _client():
    headers = {"connection": "close"}  # a later test's gateway may get the same port
    return openai.OpenAI(base_url="http://127.0.0.1", api_key="none", max_retries=0, default_headers=headers)


def create(gateway, stream=False, model="m", **fields):
    if not stream:
        return sdk(gateway).create(model=model, **fields)
    return list(sdk(gateway).create(model=model, stream=True, **fields))[-1].response


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": call.call_id, "output": f"{call.name} done"} for call in calls]


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]
