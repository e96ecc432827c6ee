"""The command line. Only the command that runs is imported, so that one such as `show` starts quickly."""

from importlib import import_module

import click

from sseproxy.core.version import __version__

_COMMANDS = {
    "check": "probe.command:check",
    "demo": "demo.command:demo",
    "import-litellm": "litellm.command:import_litellm",
    "keys": "keys:keys",
    "replay": "replay:replay",
    "serve": "serve:serve",
    "show": "reports:show",
    "teams": "keys:teams",
    "usage": "reports:usage",
    "validate": "validate:validate",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _, name = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"sseproxy.cli.{module}"), name)
        return command


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="sseproxy")
def main() -> None:
    """An LLM gateway whose answers end the way the client expects, exactly once."""
