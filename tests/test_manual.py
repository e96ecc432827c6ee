"""The manual's commands run, its links resolve, and it names the interface."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from typing import get_args

import click
import pytest

import sseproxy
from sseproxy.cli.main import main
from sseproxy.config.presets import presets
from sseproxy.config.schema import ClientKey, Model, Price, Provider, Server, Team
from sseproxy.core.profile import Profile
from sseproxy.core.record import Attempt, Flaw, Record
from sseproxy.gate.table import REPAIRS
from sseproxy.monitoring.metrics import COUNTERS, GAUGES
from sseproxy.operations.registry import OPERATIONS
from tests.ops.programs import program
from tests.support.environment import PATIENCE, ROOT, clean_environment, free_port, wait_for

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *MANUAL]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
INSTALLS_BY_NAME = re.compile(r"\b(install|uv add|poetry add|uvx|pipx run)( [^\s`;&]+)*? ['\"]?sseproxy(?![\w/.-])")


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as a path and an anchor."""
    for link in re.findall(r'(?:\]\(|src=")([^)"]+)', BLOCK.sub("", read(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in MANUAL} <= {to for to, _ in links(ROOT / "README.md")}


def test_the_code_names_only_pages_that_exist():
    files = [file for folder in ("sseproxy", "tests", "examples") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", read(file))}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_map_of_the_code_names_only_files_that_exist():
    paths = re.findall(r"`([\w./]+(?:/|\.py))`", read(ROOT / "docs/code.md"))
    folders = ROOT, ROOT / "sseproxy", ROOT / "sseproxy/formats/openai"
    assert paths and not [path for path in paths if not any((folder / path).exists() for folder in folders)]


def test_no_command_installs_the_package_by_name():
    """That name on PyPI is not ours."""
    for command in "pip install sseproxy", "pip install -U flask 'sseproxy[redis]'", "uvx sseproxy demo":
        assert INSTALLS_BY_NAME.search(command)
    assert not [(page.name, found[0]) for page in PAGES if (found := INSTALLS_BY_NAME.search(read(page)))]


def test_ci_runs_the_readmes_test_command():
    [command] = [text.strip() for _, text in BLOCK.findall(read(ROOT / "README.md")) if "pytest" in text]
    assert f"\n{command} || exit 1\n" in read(ROOT / ".ci/run")


def words_in_code():
    """Those of the manual's blocks and spans of code."""
    text = "".join(map(read, MANUAL))
    code = [*(block for _, block in BLOCK.findall(text)), *re.findall(r"`([^`\n]+)`", BLOCK.sub("", text))]
    return set(re.findall(r"[\w-]+", " ".join(code)))


def commands_and_options(group):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield name
        yield from (each.opts[0] for each in command.params if isinstance(each, click.Option))
        if isinstance(command, click.Group):
            yield from commands_and_options(command)


def test_the_manual_names_the_interface():
    tables = Server, Provider, Model, ClientKey, Team, Price, Profile, Record, Attempt
    fields = {name for table in tables for name in table.__struct_fields__}
    metrics = {*(f"{name}_total" for name in COUNTERS), *GAUGES}
    names = {*fields, *metrics, *OPERATIONS, *REPAIRS, *get_args(Flaw), *presets(), *sseproxy.__all__}
    assert names - words_in_code() == set()


def test_the_manual_names_every_command_and_option():
    """A key's flags are given once, as its settings."""
    settings = {f"--{name}".replace("_", "-") for name in ClientKey.__struct_fields__} - {"--key-env"}
    assert set(commands_and_options(main)) - settings - words_in_code() == set()


def test_the_documented_defaults_are_the_real_ones():
    """A row of a table has its settings in the first cell, and their defaults in the second."""
    units, checked = {"": 1, " MiB": 1 << 20, " GiB": 1 << 30}, set()
    rows = re.findall(r"^\| (`.+?`) \| (.+?) \|", read(ROOT / "docs/configuration.md"), re.MULTILINE)
    pairs = [pair for names, values in rows for pair in zip(names.split(", "), values.split(", "), strict=False)]
    pairs += re.findall(r"\| (`\w+`), (\d+(?: MiB)?) \|", read(ROOT / "docs/limits.md"))
    for name, value in pairs:
        if number := re.fullmatch(r"`?(\d+)`?(| MiB| GiB)", value):
            assert getattr(Server(), name.strip("`")) == int(number[1]) * units[number[2]], name
            checked.add(name.strip("`"))
    assert checked == {name for name in Server.__struct_fields__ if type(getattr(Server(), name)) is int}


class Terminal:
    """One shell, so that variables and background jobs outlast a block of commands."""

    def __init__(self, folder):
        self._output, self._status = folder / "output", folder / "status"
        command = folder / "sseproxy"  # stands in for the installation, which needs the network
        command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m sseproxy "$@"\n')
        command.chmod(0o700)
        env = clean_environment(folder, PATH=f"{folder}{os.pathsep}{os.environ['PATH']}", TMPDIR=str(folder))
        self._shell = subprocess.Popen(
            [program("bash")], stdin=subprocess.PIPE, cwd=folder, env=env, text=True, start_new_session=True
        )

    def run(self, commands):
        """Returns their output, and whether all of them succeeded."""
        self._status.write_text("")
        output, status = shlex.quote(str(self._output)), shlex.quote(str(self._status))
        script = f"ok=yes; trap ok=no ERR; {{\n{commands}}} > {output} 2>&1 < /dev/null; echo $ok > {status}\n"
        print(script, file=self._shell.stdin, flush=True)
        succeeded = wait_for(self._status.read_text, commands) == "yes\n"
        return read(self._output), succeeded

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)  # its servers too
        self._shell.communicate(timeout=PATIENCE)


def is_shown(expected, output):
    """Each expected line is a line of the output. An ellipsis stands for any text."""
    patterns = (".*".join(map(re.escape, line.split("…"))) for line in expected.splitlines())
    return all(re.search(f"^{pattern}$", output, re.MULTILINE) for pattern in patterns)


def test_the_tutorial_runs_as_it_is_printed(tmp_path):
    """Only the ports differ. A reader pauses between blocks, so a block is repeated until its output is as printed."""
    program("curl")
    ports = {"8700": str(free_port()), "8787": str(free_port())}
    page = re.sub("|".join(ports), lambda port: ports[port[0]], read(ROOT / "docs/tutorial.md"))
    (_, installation), *blocks = BLOCK.findall(page)
    assert installation.endswith("pip install -q .\n")

    def succeeds(commands, expected=""):
        output, succeeded = terminal.run(commands)
        print(commands, output)  # pytest shows it if the test failed
        return succeeded and is_shown(expected, output)

    terminal = Terminal(tmp_path)
    try:
        for (language, text), (next_language, next_text) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
            if language == "sh" and next_language == "text":
                wait_for(partial(succeeds, text, next_text), next_text)
            elif language == "sh":
                assert succeeds(text)
                for port in re.findall(r"--port (\d+)", text):
                    wait_for(partial(succeeds, f"curl -sf http://127.0.0.1:{port}/healthz\n"), "the server")
        assert succeeds("wait\n")  # the last block has stopped both servers
    finally:
        terminal.close()
