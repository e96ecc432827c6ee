"""How each coding agent is pointed at a gateway: the settings of docs/clients.md, and no telemetry or updates."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.environment import PATIENCE, clean_environment

MODEL = "fast"
HERE = Path(__file__).parent
PROGRAMS = os.environ.get("SSEPROXY_TEST_AGENTS", "")  # npm's folder of commands
PYTHON = os.environ.get("SSEPROXY_TEST_AGENTS_PYTHON", "")  # one that has openai-agents


class Setup(NamedTuple):
    command: list[str]  # the prompt comes last
    variables: dict[str, str]
    files: dict[str, str]  # below the home folder


def claude(url, key, model=MODEL):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": key,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return Setup(["claude", "--model", model, "--print"], variables, {})


def codex(url, key, model=MODEL):
    config = f"""
        model = "{model}"
        model_provider = "sseproxy"
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false

        [model_providers.sseproxy]
        name = "sseproxy"
        base_url = "{url}/v1"
        wire_api = "responses"
        env_key = "SSEPROXY_KEY"
    """
    return Setup(["codex", "exec", "--skip-git-repo-check"], {"SSEPROXY_KEY": key}, {".codex/config.toml": config})


def codex_as_openai(url, key, compact_at):
    """Codex's built-in provider leaves compaction to the server, and tries a WebSocket first."""
    config = f"""
        model = "{MODEL}"
        openai_base_url = "{url}/v1"
        model_auto_compact_token_limit = {compact_at}
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false
    """
    return Setup(["codex", "exec", "--skip-git-repo-check"], {"CODEX_API_KEY": key}, {".codex/config.toml": config})


def gemini(url, key, model=MODEL):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    variables = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": key}
    command = ["gemini", "--skip-trust", "--model", model, "--prompt"]
    return Setup(command, variables, {".gemini/settings.json": json.dumps(settings)})


def opencode(url, key, model=MODEL, package="@ai-sdk/anthropic"):
    provider = {
        "npm": package,
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:SSEPROXY_KEY}"},
        "models": {model: {}},
    }
    config = {"model": f"sseproxy/{model}", "provider": {"sseproxy": provider}}
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")}
    files = {".config/opencode/opencode.json": json.dumps(config)}
    return Setup(["opencode", "run", "--pure"], {"SSEPROXY_KEY": key, **quiet}, files)


def vercel_sdk(url, key, mode):
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key, "PACKAGES": str(Path(PROGRAMS).absolute())}
    return Setup([shutil.which("node"), HERE / "vercel_loop.mjs", mode], variables, {})


def agents_sdk(url, key, mode):
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    return Setup([Path(PYTHON).absolute(), HERE / "agents_sdk_loop.py", mode], variables, {})


def run(setup, prompt, *, home, folder):
    """Returns the `CompletedProcess`, with its output as text."""
    for name, text in setup.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    name, *arguments = setup.command
    with subprocess.Popen(
        [Path(PROGRAMS, name).absolute(), *arguments, prompt],
        cwd=folder,
        env=clean_environment(home) | setup.variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=4 * PATIENCE)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # what it started too
    return subprocess.CompletedProcess(process.args, process.returncode, *output)
