"""The command line. Each command imports what only it needs when it runs, so that `--help` stays quick."""

import click

from sseproxy.cli.demo.command import demo
from sseproxy.cli.keys import keys
from sseproxy.cli.litellm.command import import_litellm
from sseproxy.cli.probe.command import check
from sseproxy.cli.replay.command import replay
from sseproxy.cli.serve import serve
from sseproxy.cli.show import show
from sseproxy.cli.usage import usage
from sseproxy.cli.validate import validate
from sseproxy.core.version import __version__


@click.group(commands=[serve, validate, import_litellm, keys, demo, check, usage, show, replay])
@click.version_option(__version__, prog_name="sseproxy")
def main() -> None:
    """An LLM gateway whose answers end the way the client expects, exactly once."""
