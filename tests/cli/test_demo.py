import re
import shutil
import signal
import subprocess

import pytest

from sseproxy.cli.demo.provider import FAULTS, PIECES
from tests.support.client import ask
from tests.support.environment import PATIENCE, free_port
from tests.support.questions import FORMATS, PAIRS
from tests.support.serve import Served, run_sseproxy

DEMO = ("sseproxy", "demo", "--serve", "--port", "0")


@pytest.fixture(scope="module")
def demo():
    with Served(arguments=DEMO) as demo:
        yield demo


def scenes(output):
    """Each scene's title, with the text of its left and right column."""
    found = {}
    for title, scene in re.findall(r"^\d\. (.+?)  \((.*?)Logged as", output, re.MULTILINE | re.DOTALL):
        rows = [line.split("│") for line in scene.splitlines() if "│" in line]
        found[title] = [" ".join(" ".join(column).split()) for column in zip(*rows, strict=True)]
    return found


def test_it_shows_each_fault_and_its_repair(tmp_path):
    no_proxy_here = {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": ""}
    run = run_sseproxy("demo", folder=tmp_path, env=no_proxy_here | {"COLUMNS": "80"})
    assert (run.returncode, run.stderr) == (0, "")
    assert "scripted" in run.stdout.splitlines()[0]
    assert max(map(len, run.stdout.splitlines())) <= 80
    assert list(tmp_path.iterdir()) == []

    shown = scenes(run.stdout)
    assert {title: [side.count("data: [DONE]") for side in sides] for title, sides in shown.items()} == {
        "A missing [DONE]": [0, 1],
        "A doubled [DONE]": [2, 1],
        "A [DONE] after message_stop": [1, 0],
        "A [DONE] on a JSON body": [1, 0],
        "A cut stream": [0, 1],
        "A cut stream that ends whole": [0, 1],
        "An empty answer in a clean 200": [1, 1],
    }
    assert all("✗" in sent and "✓" in got for sent, got in shown.values())
    assert "usage" not in run.stdout and "+" not in shown["A [DONE] after message_stop"][1]
    assert "200 application/json" in shown["A [DONE] on a JSON body"][1]
    assert '"error"' in shown["A cut stream"][1] and "- data" not in shown["A cut stream"][0]
    assert [side.count("is scripted.") for side in shown["A cut stream that ends whole"]] == [0, 1]
    assert [side.count("is scripted.") for side in shown["An empty answer in a clean 200"]] == [0, 1]
    assert re.findall(r"Logged as (\w+)", run.stdout) == [*["repaired"] * 4, "failed", "repaired", "repaired"]


def test_it_falls_back_to_ascii(tmp_path):
    run = run_sseproxy("demo", folder=tmp_path, env={"PYTHONIOENCODING": "cp1252"})
    assert run.returncode == 0 and run.stdout.isascii()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_every_fault_ends_correctly_in_every_pair(demo, client, provider, stream):
    for model in ("any-name", *FAULTS):
        result = ask(demo.url, client, f"scripted-{provider}/{model}", stream=stream).read()
        assert result.error if model == "cut" else (result.text, result.stop) == ("".join(PIECES), "end")


@pytest.mark.parametrize("format", FORMATS)
def test_any_model_name_and_key_are_answered(demo, format):
    for model in ("gpt-5", "claude-sonnet-4-5", "gemini-2.5-flash", "vendor/model"):
        assert ask(demo.url, format, model, key="anything").read().text == "".join(PIECES)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_printed_curl_line_works(demo):
    demo.wait_for_log("Ctrl+C")
    command = re.search(r"curl .*\\\n.*", demo.log)[0]
    run = subprocess.run(command, shell=True, capture_output=True, timeout=PATIENCE, check=True)
    assert b"This answer" in run.stdout and run.stdout.endswith(b"data: [DONE]\n\n")


def test_a_taken_port_is_explained(demo, tmp_path):
    run = run_sseproxy("demo", "--serve", "--port", demo.port, folder=tmp_path)
    assert run.returncode == 1
    assert str(demo.port) in run.stderr and "in use" in run.stderr and "Traceback" not in run.stderr


def test_it_logs_requests_writes_no_file_and_stops_on_ctrl_c(serve):
    demo = serve(arguments=DEMO)
    demo.wait_for_log("Ctrl+C")
    ask(demo.url, "openai", "missing-done", stream=True).read()
    assert "missing-done" in demo.wait_for_log("repaired")
    assert list(demo.folder.iterdir()) == []
    demo.signal(signal.SIGINT)
    assert demo.process.wait(PATIENCE) == 0
