import secrets

import pytest

from tests.agents import programs
from tests.agents.model import FIRST_FILE
from tests.support.environment import made_up_key


class Task:
    def __init__(self, provider, serve, root):
        self._provider, self._serve = provider, serve
        self._home, self.folder = root / "home", root / "project"
        self._home.mkdir()
        self.folder.mkdir()
        second, word = f"{secrets.token_hex(4)}.txt", secrets.token_hex(8)
        (self.folder / FIRST_FILE).write_text(f"next={second}\n")
        (self.folder / second).write_text(f"word={word}\n")
        self.answer = f"The word is {word}."

    def run(self, agent, format, model, first=None, **server):
        """`first` plays a target that is asked before the model."""
        if first:
            self._provider.script("first", first)
        self._provider.script("m", model)
        self.gateway = self._serve(
            {
                "server": server,
                "providers": {"p": self._provider.table(format)},
                "models": {"*": ["p/first", "p/m"] if first else ["p/m"]},
                "keys": {"agent": {"key_env": "KEY"}},
            }
        )
        setup = agent(self.gateway.url, made_up_key("KEY"))
        prompt = f"Follow {FIRST_FILE} and tell me the word."
        done = programs.run(setup, prompt, home=self._home, folder=self.folder)
        print(done.stdout, done.stderr)  # pytest shows it if the test failed
        return done


@pytest.fixture
def task(provider, serve, tmp_path):
    return Task(provider, serve, tmp_path)
