import html
import os
import re
import shlex
import shutil
import subprocess
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sseproxy.cooldowns import Cooldowns
from sseproxy.ops import Operations
from sseproxy.record import Attempt
from tests.ops.samples import HOSTILE, record
from tests.support.environment import made_up_key

CHROMIUM_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --virtual-time-budget=5000 --dump-dom"""

# Shows the page at a phone's width and a desktop's, with everything unfolded, and reports what it finds.
FRAMES = """<!doctype html><iframe src="/llm/" width="360"></iframe><iframe src="/llm/" width="1280"></iframe>
<script>onload = () => {
  document.body.textContent = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, root = page.documentElement;
    page.querySelectorAll("details").forEach(each => each.open = true);
    const button = page.querySelector("button.copy");
    button.click();
    return [page.title, page.scripts.length, root.scrollWidth <= root.clientWidth, button.hidden,
            page.querySelector(".bar").offsetHeight > 50, page.getSelection().toString().split("\\n")[0]];
  }).join(" | ");
}</script>"""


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
    assert "<b>$(" not in page
    claude, codex, gemini, *programs = snippets(page)
    assert shlex.split(claude)[1] == f"ANTHROPIC_BASE_URL={base_url}"
    assert shlex.split(gemini)[1] == f"GOOGLE_GEMINI_BASE_URL={base_url}"
    provider = tomllib.loads(codex)["model_providers"]["sseproxy"]
    assert (provider["base_url"], provider["wire_api"]) == (f"{base_url}/v1", "responses")
    for program, url in zip(programs, [f"{base_url}/v1", base_url, base_url], strict=True):
        assert url in compile(program, "snippet", "exec").co_consts


def test_in_a_browser_it_fits_copies_and_runs_nothing_foreign(operations, tmp_path):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("chromium is not on PATH")
    ops = operations(False, tokens_per_day=5000)
    for name in (*HOSTILE, "long" * 100):
        ops.record(record(name, error=name))
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            if self.path == "/llm/":
                self.send_header("Content-Security-Policy", Operations.PAGE_POLICY.partition("frame-ancestors")[0])
            self.end_headers()
            self.wfile.write((ops.page("http://127.0.0.1/llm") if self.path == "/llm/" else FRAMES).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        command = [chromium, *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path}"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            command.append("--no-sandbox")
        shown = subprocess.run(
            [*command, f"http://127.0.0.1:{server.server_port}/"], capture_output=True, text=True, timeout=90
        )
        server.shutdown()
    found = "sseproxy status,1,true,false,true,export ANTHROPIC_BASE_URL=http://127.0.0.1/llm"
    assert f"{found} | {found}" in shown.stdout
    assert set(asked) <= {"/", "/favicon.ico", "/llm/"}
