"""The real coding agents, through the gateway, against a scripted provider. docs/clients.md says how to run this."""

import os
import secrets
from functools import partial

import pytest

from tests.agents import programs
from tests.agents.model import FIRST_FILE, LAST_TURN, Model, returned_reasoning, sent_reasoning
from tests.support.environment import made_up_key
from tests.support.questions import FORMATS

PROGRAMS = os.environ.get("SSEPROXY_TEST_AGENTS")
AGENTS = {
    "claude": programs.claude,
    "codex": programs.codex,
    "gemini": programs.gemini,
    "opencode": programs.opencode,
}

pytestmark = pytest.mark.skipif(not PROGRAMS, reason="set SSEPROXY_TEST_AGENTS to the folder with the agents' commands")


class Task:
    def __init__(self, provider, serve, root):
        self._provider, self._serve = provider, serve
        self._home, self.folder = root / "home", root / "project"
        self._home.mkdir()
        self.folder.mkdir()
        second, word = f"{secrets.token_hex(4)}.txt", secrets.token_hex(8)
        (self.folder / FIRST_FILE).write_text(f"next={second}\n")
        (self.folder / second).write_text(f"word={word}\n")
        self.answer = f"The word is {word}"

    def run(self, agent, format, model):
        self._provider.script("m", model)
        self.gateway = self._serve(
            {
                "providers": {"p": self._provider.table(format)},
                "models": {"*": ["p/m"]},
                "keys": {"agent": {"key_env": "KEY"}},
            }
        )
        setup = agent(self.gateway.url, made_up_key("KEY"))
        prompt = f"Follow {FIRST_FILE} and tell me the word."
        done = programs.run(setup, prompt, programs=PROGRAMS, home=self._home, folder=self.folder)
        print(done.stdout, done.stderr)  # pytest shows it if the test failed
        return done


@pytest.fixture
def task(provider, serve, tmp_path):
    return Task(provider, serve, tmp_path)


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
