"""The status page of a gateway that is mounted under a prefix, in headless Chromium."""

import os
import subprocess

from werkzeug import Request, Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from sseproxy import Config, Gateway
from sseproxy.web.threaded import serving
from tests.ops.programs import program
from tests.ops.samples import HOSTILE
from tests.support.questions import question, route

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--virtual-time-budget=5000",
    "--dump-dom",
]

# Shows the page at a phone's width and a desktop's, with everything unfolded, and reports what it finds.
FRAMES = """<!doctype html><iframe src="/llm/" width="360"></iframe><iframe src="/llm/" width="1280"></iframe>
<script>onload = () => {
  document.body.textContent = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, root = page.documentElement;
    page.querySelectorAll("details").forEach(each => each.open = true);
    const button = page.querySelector("button.copy");
    button.click();
    return [page.title, page.scripts.length, page.body.innerText.includes("document.title="),
            root.scrollWidth <= root.clientWidth, button.hidden, page.querySelector(".bar").offsetHeight > 50,
            page.getSelection().toString().split("\\n")[0]];
  }).join(" | ");
}</script>"""


def test_the_page_fits_copies_and_runs_nothing_foreign(provider, tmp_path):
    command = [program("chromium", "chromium-browser", "google-chrome"), *FLAGS, f"--user-data-dir={tmp_path}"]
    if os.name == "posix" and os.geteuid() == 0:
        command.append("--no-sandbox")
    gateway = Gateway(Config.from_dict({"providers": {"p": provider.table("openai")}}))
    for name in (*HOSTILE, "long" * 50):
        Client(gateway).post(route("openai"), json=question("openai", name), buffered=True)
    site = DispatcherMiddleware(Response(FRAMES, mimetype="text/html"), {"/llm": gateway})
    asked = set()

    @Request.application
    def framable(request):
        asked.add(request.path)
        response = Response.from_app(site, request.environ)
        response.content_security_policy.pop("frame-ancestors", None)
        return response

    with serving(framable) as port:
        shown = subprocess.run([*command, f"http://127.0.0.1:{port}/"], capture_output=True, text=True, timeout=120)
    found = f"sseproxy status,1,true,true,false,true,export ANTHROPIC_BASE_URL=http://127.0.0.1:{port}/llm"
    assert f"{found} | {found}" in shown.stdout
    assert asked <= {"/", "/favicon.ico", "/llm/"}
