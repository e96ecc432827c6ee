import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import anthropic
import openai
import pytest
from google.genai import errors

from sseproxy import Config
from sseproxy.cli.demo.provider import PIECES
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import PATIENCE, ROOT, free_port, made_up_key, wait_for
from tests.support.provider import HANG, Reply
from tests.support.questions import question
from tests.support.reader import assert_same, read_json, read_stream
from tests.support.serve import Served, run_python, run_sseproxy

EXAMPLES = ROOT / "examples"
KEY = made_up_key("TEAM_KEY")
NGINX = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
TEXT = "".join(PIECES)
SCRIPTS = {
    "openai_chat.py": openai.APIError,
    "openai_responses.py": openai.APIError,
    "anthropic_messages.py": anthropic.APIError,
    "google_gemini.py": errors.APIError,
}


@pytest.fixture(scope="module")
def demo():
    with Served(arguments=("sseproxy", "demo", "--serve", "--port", "0")) as demo:
        yield demo


@pytest.mark.parametrize(("script", "error"), SCRIPTS.items())
def test_sdk_scripts(demo, script, error, monkeypatch, capsys):
    def run(model):
        monkeypatch.setattr(sys, "argv", [script, model, demo.url])
        runpy.run_path(str(EXAMPLES / script))

    run("any")
    assert capsys.readouterr().out == TEXT + "\n"
    with pytest.raises(error):
        run("cut")
    assert capsys.readouterr().out == PIECES[0]


def flask_client(example, upstream):
    return runpy.run_path(str(EXAMPLES / example))["create_app"](upstream).test_client()


def test_flask_mount(demo):
    client = flask_client("flask_mount.py", demo.url)
    with client.post("/llm/v1/responses", json=question("responses", "any")) as response:
        result = read_json("responses", response.data)
    assert result.text == TEXT
    assert wait_for(lambda: client.get("/tokens").json) == {"any": result.usage.input + result.usage.output}


def test_flask_relay(demo):
    with flask_client("flask_relay.py", demo.url).post("/chat", data={"prompt": "Hello"}) as response:
        result = read_stream("openai", response.data)
    assert (result.text, result.stop) == (TEXT, "end")


def example_config(folder, upstream, *settings):
    text = (EXAMPLES / "sseproxy.toml").read_text().replace("http://127.0.0.1:8787", upstream)
    path = folder / "sseproxy.toml"
    path.write_text(text.replace("[server]\n", "\n".join(["[server]", *settings, ""])))
    return path


def assert_passes_check(url, folder):
    run = run_sseproxy("check", url, "--model", "fast", "--key-env", "KEY", folder=folder, env={"KEY": KEY})
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_configuration(demo, serve, tmp_path):
    arguments = ("sseproxy", "serve", "--config", example_config(tmp_path, demo.url), "--port", "0")
    assert_passes_check(serve(arguments=arguments, env={"TEAM_KEY": KEY}).url, tmp_path)


def test_the_configuration_with_every_setting_turned_on(tmp_path, monkeypatch):
    text = re.sub(r"^#(?=\S)", "", (EXAMPLES / "sseproxy.toml").read_text(), flags=re.MULTILINE)
    for variable in re.findall(r'"([A-Z_]+KEY\w*)"', text):
        monkeypatch.setenv(variable, made_up_key(variable))
    (tmp_path / "all.toml").write_text(text)
    assert list(Config.from_file(tmp_path / "all.toml").providers) == ["demo", "anthropic", "deepseek"]


def gunicorn(config):
    arguments = ("gunicorn", "-c", EXAMPLES / "gunicorn.conf.py", "--bind", "127.0.0.1:0")
    return Served(arguments=arguments, env={"SSEPROXY_CONFIG": str(config), "TEAM_KEY": KEY})


def test_gunicorn_refuses_one_stream_too_many_and_ends_open_ones_on_sigterm(provider, tmp_path):
    provider.script("first-choice", Reply(*answers.stream("openai").cut, HANG))
    with gunicorn(example_config(tmp_path, provider.url, "max_streams = 1", "drain_timeout = 0.1")) as gateway:
        stream = ask(gateway.url, "openai", "fast", stream=True, key=KEY)
        assert ask(gateway.url, "openai", "fast", stream=True, key=KEY).status == 503
        gateway.process.terminate()
        assert stream.read().error


@contextmanager
def nginx(folder, gateway):
    port = free_port()
    snippet = (EXAMPLES / "nginx.conf").read_text().replace("http://127.0.0.1:8788", gateway.url)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"server {{ listen 127.0.0.1:{port};\n{snippet}}}"
    http = f"http {{ access_log off; {paths} {server} }}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid; events {{}} {http}")

    def answers_health():
        assert process.poll() is None, "nginx stopped"
        with suppress(ConnectionError):
            return send(f"http://127.0.0.1:{port}/healthz").body

    process = subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    try:
        wait_for(answers_health, "nginx to start")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait(PATIENCE)


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_nginx_in_front_of_gunicorn(provider, tmp_path):
    with gunicorn(example_config(tmp_path, provider.url)) as gateway, nginx(tmp_path, gateway) as url:
        assert_passes_check(url, tmp_path)

        frames, seen = answers.stream("openai"), threading.Event()
        provider.script("first-choice", Reply(*frames.cut, seen, *frames.finish, *frames.terminator))
        long_prompt = "x" * (2 << 20)  # above nginx's default limit
        response = ask(url, "openai", "fast", prompt=long_prompt, stream=True, key=KEY)
        response.read_until(b"Hello")
        seen.set()
        assert_same(response.read(), answers.TEXT, usage=False)


def test_the_dockerfiles_command_and_health_check(provider, serve, tmp_path):
    text = (EXAMPLES / "Dockerfile").read_text()
    health, command = (json.loads(each) for each in re.findall(r"CMD (\[.*\])", text))
    port = str(free_port())
    arguments = [each.replace("0.0.0.0", "127.0.0.1").replace("8787", port) for each in ("sseproxy", *command)]
    probe = [each.replace("8787", port) for each in health[1:]]
    assert run_python(*probe, folder=tmp_path).returncode == 1
    serve({"providers": {"p": provider.table("openai")}}, arguments=arguments)
    assert run_python(*probe, folder=tmp_path).returncode == 0
