"""Runs the gateway as a user would: a subprocess with a clean environment, in a temporary folder.

    tables = {"server": {"keepalive": 0.05}, "providers": {"p": provider.table("openai", api_key_env="KEY")}}
    with Served(tables) as gateway:          # or the `serve` fixture; returns once /healthz answers
        gateway.url, gateway.port, gateway.folder, gateway.process
        gateway.log                          # stdout and stderr so far
        gateway.wait_for_log("repaired")
        gateway.configure(other_tables)      # rewrites the file
        gateway.signal(signal.SIGHUP)
        gateway.stop()                       # SIGTERM; returns the exit code

Each variable that the tables name in an `api_key_env` or `key_env` is set to `made_up_key(variable)`;
`env={...}` adds or replaces variables. `arguments=[...]` runs something else after `python -m`; it must
print its URL. `run_sseproxy("usage", "--json", folder=...)` runs a command to its end.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.client import send
from tests.support.environment import PATIENCE, clean_environment, made_up_key, wait_for

SERVE = ("sseproxy", "serve", "--config", "sseproxy.toml", "--port", "0")


class Served:
    def __init__(self, tables=None, *, env=None, arguments=SERVE):
        self._tables, self._env, self._arguments = tables, env or {}, arguments

    def __enter__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="sseproxy-")
        self._log = Path(self._temporary.name, "log")
        self.folder = Path(self._temporary.name, "folder")
        self.folder.mkdir()
        if self._tables is not None:
            self.configure(self._tables)
        keys = {variable: made_up_key(variable) for variable in _key_variables(self._tables or {})}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *map(str, self._arguments)],
                cwd=self.folder,
                env=clean_environment(self.folder, PYTHONUNBUFFERED="1") | keys | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            wait_for(self._answers, "the server to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its workers too
        self.process.wait()
        print(self.log)  # pytest shows it if the test failed
        self._temporary.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text):
        """Returns the first line that holds `text`."""
        return wait_for(lambda: [line for line in self.log.splitlines() if text in line], f"{text!r} in the log")[0]

    def configure(self, tables):
        lines = [f"{name} = {_toml(table)}\n" for name, table in tables.items()]
        (self.folder / "sseproxy.toml").write_text("".join(lines), encoding="utf-8")

    def signal(self, number):
        self.process.send_signal(number)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.process.wait(PATIENCE)

    def _answers(self):
        assert self.process.poll() is None, f"the server stopped:\n{self.log}"
        if address := re.search(r"(http://127\.0\.0\.1:(\d+))\s", self.log):
            self.url, self.port = address[1], int(address[2])
            return send(self.url + "/healthz").body is not None
        return False


def run_sseproxy(*arguments, folder, env=None):
    """Returns the `CompletedProcess`, with its output as text."""
    return run_python("-m", "sseproxy", *arguments, folder=folder, env=env)


def run_python(*arguments, folder, env=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=clean_environment(folder, PYTHONUTF8="1") | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=2 * PATIENCE,
    )


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)


def _key_variables(tables):
    for table in (*tables.get("providers", {}).values(), *tables.get("keys", {}).values()):
        names = table.get("api_key_env") or table.get("key_env") or []
        yield from [names] if isinstance(names, str) else names
