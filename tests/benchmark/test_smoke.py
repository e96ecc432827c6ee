"""Keeps the benchmark runnable, and its checks honest. Nothing here depends on speed."""

import re
import sys
from xml.etree import ElementTree

import pytest

from tests.benchmark.call import Call
from tests.benchmark.job import Failed, Job
from tests.benchmark.script import Script
from tests.support import answers
from tests.support.questions import FORMATS
from tests.support.serve import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ([], [6, 2, 1, 4]),
        (["cpu", "delay", "--chart", "chart.svg"], [20, 8, 9, 2]),
        (["growth", "memory", "capacity", "library"], [3, 2, 8, 6, 2, 4, 4, 2, 2]),
        (["kept"], [2, 1, 1]),
    ],
    ids=["conclusions", "cpu and delay", "the other details", "kept answers"],
)
def test_every_section_gives_full_tables(tmp_path, arguments, rows):
    done = run_python("-m", "tests.benchmark", "--smoke", *arguments, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    tables = [re.findall(r"^\| (.+) \|$", part, re.MULTILINE) for part in done.stdout.split("### ")[1:]]
    assert [len(lines) - 2 for lines in tables] == rows
    assert all(len({line.count("|") for line in lines}) == 1 for lines in tables)
    if "--chart" in arguments:
        assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}rect")[1:]) == 12


@pytest.mark.parametrize("format", FORMATS)
def test_only_a_whole_answer_counts(format):
    def answered(*frames):
        call, body = Call(), b"".join(frames)
        assert call.receive(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        return [call]

    job = Job(format, format, Script(3))
    sent, shorter = (answers.stream(format, Script(events).answer) for events in (3, 2))
    job.verify(answered(*sent.whole))
    for frames in (sent.cut, shorter.whole, [*sent.cut, answers.error_frame(format)]):
        with pytest.raises(Failed):
            job.verify(answered(*frames))
