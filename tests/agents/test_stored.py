"""Real clients that count on the server to keep their conversation. docs/code.md says how to run this."""

import re
from dataclasses import replace
from functools import partial

import pytest

from tests.agents import programs
from tests.agents.model import LAST_TURN, Model, returned_reasoning, sent_reasoning, tool_results
from tests.stored.calls import TRANSLATED
from tests.support.answers import Answer, Usage
from tests.support.provider import answering

COMPACT_AT = 50_000

needs_npm = pytest.mark.skipif(not programs.PROGRAMS, reason="set SSEPROXY_TEST_AGENTS to npm's folder of commands")
needs_python = pytest.mark.skipif(not programs.PYTHON, reason="set SSEPROXY_TEST_AGENTS_PYTHON")
SDKS = [pytest.param(programs.vercel_sdk, marks=needs_npm), pytest.param(programs.agents_sdk, marks=needs_python)]


@pytest.mark.parametrize("mode", ["stream", "json"])
@pytest.mark.parametrize("format", TRANSLATED)
@pytest.mark.parametrize("sdk", SDKS)
def test_an_sdk_finishes_a_tool_loop_by_ids(task, sdk, format, mode):
    model = Model(task.folder)
    done = task.run(partial(sdk, mode=mode), format, model)
    assert done.returncode == 0 and task.answer in done.stdout
    assert returned_reasoning(model.calls[-1]) == [sent_reasoning(format, turn) for turn in range(LAST_TURN)]


@pytest.mark.parametrize("sdk", SDKS)
def test_that_loop_needs_the_store(task, sdk):
    done = task.run(partial(sdk, mode="json"), "anthropic", Model(task.folder), stored_responses=False)
    assert done.returncode and "stores no responses" in done.stderr


class Forgetful(Model):
    """Its first answer fills the context. After that, only its own summary can tell it which file comes next."""

    summaries = 0

    def __call__(self, call):
        if b"answer with the summary alone" not in call.body:
            return super().__call__(call)
        self.summaries += 1
        return answering(Answer(("So far: ", re.search(r"next=[\w.]+", tool_results(call)[-1])[0])))(call)

    def _answer(self, turn, reader, result):
        if not self.summaries:
            return replace(super()._answer(turn, reader, result), usage=Usage(2 * COMPACT_AT, 10))
        summary = re.search(r"So far: next=[\w.]+", self.calls[-1].body.decode())[0]
        return super()._answer(turn, reader, result if turn else summary)


@needs_npm
@pytest.mark.parametrize("format", TRANSLATED)
def test_codex_compacts_and_goes_on(task, format):
    model = Forgetful(task.folder)
    done = task.run(partial(programs.codex_as_openai, compact_at=COMPACT_AT), format, model)
    assert done.returncode == 0 and task.answer in done.stdout
    assert model.summaries == 1 and [len(tool_results(call)) for call in model.calls] == [0, 0, 1]
