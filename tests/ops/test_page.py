import html
import json
import re
import shlex
import tomllib

import pytest

from sseproxy.core.record import Attempt
from sseproxy.routing.cooldowns import Cooldowns
from tests.ops.samples import record
from tests.support.environment import made_up_key


def text_of(page, section):
    inside = re.search(f'<section id="{section}">(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inside)).split())


def snippets(page):
    return [html.unescape(each) for each in re.findall("<pre>(.*?)</pre>", page, re.DOTALL)]


def test_the_page_shows_health_budgets_and_attempts(operations, location):
    cooldowns = Cooldowns()
    ops = operations(location, cooldowns=cooldowns, usd_per_month=5)
    refused = Attempt(provider="openai", model="x", status=503, ending="failed", error="Overloaded")
    ops.record(record(attempts=[refused, Attempt(provider="paid", model="m", ending="clean")]))
    ops.record(record(ending="repaired", repairs=["mended"]))
    ops.record(record(provider="unpriced"))
    cooldowns.failed("google/g#GOOGLE_KEY", 600)
    page = ops.page("http://127.0.0.1")
    for line in (
        "paid healthy 2 50.0% 50.0% 0.0%",
        "openai failing 1",
        "deepseek idle",
        "cooling g with GOOGLE_KEY",
    ):
        assert line in text_of(page, "providers")
    assert "team $0.2000 of $5.00 this month 3 360 >$0.2000" in text_of(page, "keys")
    assert "unpriced/m 1 120 unknown" in text_of(page, "models")
    assert re.search(r"Repairs: mended.*failed openai/x . 503 .* Overloaded clean paid/m", text_of(page, "recent"))
    assert made_up_key("TEAM_KEY") not in page


@pytest.mark.parametrize("base_url", ["https://gateway.example/llm", "http://a\"'<b>$(c)"])
def test_each_snippet_is_valid_in_its_language_whatever_the_host_header(operations, base_url):
    page = operations(False).page(base_url)
    assert "No requests yet" in page
    assert "<b>$(" not in page
    claude, codex, gemini, opencode, *programs = snippets(page)
    assert shlex.split(claude)[1] == f"ANTHROPIC_BASE_URL={base_url}"
    assert shlex.split(gemini)[1] == f"GOOGLE_GEMINI_BASE_URL={base_url}"
    provider = tomllib.loads(codex)["model_providers"]["sseproxy"]
    assert (provider["base_url"], provider["wire_api"]) == (f"{base_url}/v1", "responses")
    assert json.loads(opencode.partition("\n")[2])["provider"]["sseproxy"]["options"]["baseURL"] == f"{base_url}/v1"
    for program, url in zip(programs, [f"{base_url}/v1", base_url, base_url], strict=True):
        assert url in compile(program, "snippet", "exec").co_consts
