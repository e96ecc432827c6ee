"""The real coding agents, through the gateway, against a scripted provider. docs/code.md says how to run this."""

from functools import partial

import pytest

from tests.agents import programs
from tests.agents.model import LAST_TURN, Model, Stumbling, flawed, returned_reasoning, sent_reasoning
from tests.support.questions import FORMATS

AGENTS = {
    "claude": programs.claude,
    "codex": programs.codex,
    "gemini": programs.gemini,
    "opencode": programs.opencode,
}

pytestmark = pytest.mark.skipif(not programs.PROGRAMS, reason="set SSEPROXY_TEST_AGENTS to npm's folder of commands")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_finishes_a_task_and_returns_the_reasoning(task, agent, format):
    model = Model(task.folder)
    done = task.run(AGENTS[agent], format, model)
    assert done.returncode == 0
    assert task.answer in done.stdout
    assert len(model.calls) == LAST_TURN + 1
    assert returned_reasoning(model.calls[-1]) == [sent_reasoning(format, turn) for turn in range(LAST_TURN)]


@pytest.mark.parametrize("format", FORMATS)
def test_a_chat_completions_agent_that_returns_no_signatures_finishes_too(task, format):
    done = task.run(partial(programs.opencode, package="@ai-sdk/openai-compatible"), format, Model(task.folder))
    assert task.answer in done.stdout


@pytest.mark.parametrize("format", ["openai", "anthropic"])
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_does_not_take_a_cut_answer_for_a_finished_one(task, agent, format):
    model = Model(task.folder, cut_turn=LAST_TURN, cuts=1)
    done = task.run(AGENTS[agent], format, model)
    assert "ending=failed" in task.gateway.log
    assert done.returncode or len(model.calls) > LAST_TURN + 1  # it fails, or asks again


@pytest.mark.parametrize("early", [True, False], ids=["in its text", "before its stop reason"])
@pytest.mark.parametrize("format", FORMATS)
def test_claude_code_finishes_its_task_although_each_answer_is_cut_once(task, format, early):
    model = Stumbling(task.folder, early)
    done = task.run(programs.claude, format, model, on_cut="continue")
    assert done.returncode == 0 and done.stdout.strip() == task.answer
    assert len(model.calls) == 2 * (LAST_TURN + 1)
    task.gateway.stop()  # so that the log is whole
    assert task.gateway.log.count("attempts=2") == LAST_TURN + 1 and "ending=failed" not in task.gateway.log


@pytest.mark.parametrize(("flaw", "on_cut"), [("empty", "error"), ("no_call", "error"), ("call_as_text", "hold")])
@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_finishes_its_task_although_the_first_target_is_flawed_on_every_turn(task, agent, flaw, on_cut):
    model = Model(task.folder)
    done = task.run(AGENTS[agent], "openai", model, first=partial(flawed, flaw), on_cut=on_cut)
    assert done.returncode == 0 and task.answer in done.stdout
    task.gateway.stop()  # so that the log is whole
    assert task.gateway.log.count("asked_again") == len(model.calls) == LAST_TURN + 1
