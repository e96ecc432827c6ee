import json
import logging
import os
import shlex
import signal
import threading

import pytest

from sseproxy.core.record import Attempt
from sseproxy.monitoring import log, stderr
from tests.ops.samples import HOSTILE, record
from tests.support.client import ask
from tests.support.environment import wait_for
from tests.support.serve import run_python


def attributed(**fields):
    attempts = [Attempt(provider="p", model="m", ending="clean", request_id="req_1")]
    usual = {"tags": {"project": "atlas", "team": "search"}, "user": "u-17", "caller_request_id": "ticket-5"}
    return record(attempts=attempts, usd=0.0000125, **usual | fields)


def logged(caplog, record, log_format):
    with caplog.at_level(logging.INFO, "sseproxy"):
        log.to_logger(log_format, record)
    return caplog.messages[-1]


def test_the_line_says_who_asked_and_what_it_cost():
    pairs = dict(each.split("=", 1) for each in shlex.split(log.line(attributed())))
    assert pairs.items() >= {
        ("tokens", "100+20"),
        ("usd", "0.0000125"),
        ("user", "u-17"),
        ("tags", "project=atlas,team=search"),
        ("caller_id", "ticket-5"),
        ("provider_id", "req_1"),
    }


def test_an_unknown_cost_is_not_zero(caplog):
    assert "usd" not in log.line(record())
    assert " usd=0" in log.line(record(usd=0.0))
    assert json.loads(logged(caplog, record(), "json"))["usd"] is None


@pytest.mark.parametrize("text", [*HOSTILE, "a b=c", "\u2028\ud800"])
def test_a_callers_text_stays_text(caplog, text):
    done = attributed(user=text, tags={text: text}, caller_request_id=text)
    plain, structured = logged(caplog, done, "text"), logged(caplog, done, "json")
    assert plain.isprintable() and structured.isprintable()
    assert f" user={json.dumps(text)} " in plain
    fields = json.loads(structured)
    assert (fields["user"], fields["tags"], fields["caller_id"]) == (text, {text: text}, text)
    assert (fields["tokens"]["input"], fields["stream"], fields["id"]) == (100, False, done.id)


def test_a_full_pipe_blocks_nobody_and_the_loss_is_told():
    reading, writing = os.pipe()
    stream, count = stderr.Stderr(writing), 3 * stderr.MAX_WAITING
    for number in range(count):
        print(number, "x" * 100, file=stream)
    assert stream.dropped > 0
    lines = []
    with os.fdopen(reading) as pipe:
        reader = threading.Thread(target=lambda: lines.extend(pipe))
        reader.start()
        wait_for(lambda: not any(each.name == "sseproxy-spool" for each in threading.enumerate()))
        os.close(writing)
        reader.join()
    numbers = [int(each.split()[0]) for each in lines if each.endswith(" " + "x" * 100 + "\n")]
    assert numbers == sorted(set(numbers)) and len(numbers) == count - stream.dropped
    assert sum(int(each.split()[0]) for each in lines if "were dropped" in each) == stream.dropped


EVERYTHING = """
import atexit, logging, os, sys, warnings
atexit.register(lambda: print("the last hook", file=sys.stderr))
from sseproxy.monitoring import log
log.take_over("json")
print("before the fork", file=sys.stderr)
if hasattr(os, "fork") and os.fork() == 0:
    sys.exit()
warnings.warn("a warning")
logging.getLogger("sseproxy").error("two\\nlines")
raise ValueError("the end")
"""


def test_in_json_all_that_the_process_writes_is_json_and_none_is_lost_or_doubled(tmp_path):
    lines = [json.loads(each) for each in run_python("-c", EVERYTHING, folder=tmp_path).stderr.splitlines()]
    for text in ("before the fork", "UserWarning: a warning", "ValueError: the end"):
        assert sum(text in each["message"] for each in lines) == 1
    assert ("error", "two\nlines") in [(each.get("level"), each["message"]) for each in lines]
    assert lines[-1]["message"] == "the last hook"


def test_each_request_of_serve_leaves_a_json_line_and_so_does_a_reload(provider, serve):
    tables = {"server": {"log_format": "text"}, "providers": {"p": provider.table("openai")}}
    gateway = serve(tables)
    gateway.configure(tables | {"server": {"log_format": "json"}, "prices": {"*": {"input": 1, "output": 1}}})
    gateway.signal(signal.SIGHUP)
    assert json.loads(gateway.wait_for_log("reloaded"))["level"] == "warning"
    wait_for(lambda: ask(gateway.url, "openai", user="u-17").body and '"user":"u-17"' in gateway.log)
    assert gateway.stop() == 0
    last = json.loads(gateway.log.splitlines()[-1])
    assert (last["message"], last["ending"], last["target"]) == ("request", "clean", "p/m") and last["usd"] > 0


def test_a_process_whose_log_is_full_still_exits(tmp_path):
    script = """
import logging, os
from sseproxy.monitoring import log
os.dup2(os.pipe()[1], 2)
log.take_over("text")
for _ in range(5000):
    logging.getLogger("sseproxy").error("x" * 100)
"""
    assert run_python("-c", script, folder=tmp_path).returncode == 0
