"""The command itself."""

from importlib.util import find_spec
from pathlib import Path

import click

from sseproxy.core.errors import ConfigError


@click.command("import-litellm")
@click.argument("file", type=click.Path(path_type=Path))
def import_litellm(file: Path) -> None:
    """Print a LiteLLM config.yaml as TOML. What has no counterpart is listed on standard error."""
    if not find_spec("yaml"):
        raise click.ClickException("this needs a further package; run pip install 'sseproxy[litellm]'")
    from sseproxy.cli.litellm.conversion import convert
    from sseproxy.cli.litellm.source import Source
    from sseproxy.cli.litellm.writing import as_toml

    source = Source()
    try:
        tables = convert(source.read(file))
    except ConfigError as error:
        raise click.ClickException(source.scrubbed(f"{file}: {error}")) from None
    if tables["providers"]:
        click.echo(source.scrubbed(as_toml(tables)).encode(errors="replace"), nl=False)  # UTF-8 in any terminal
    for note in source.report():
        click.echo(source.scrubbed(note), err=True)
    if not tables["providers"]:
        raise click.ClickException(f"{file}: nothing under model_list could be carried over")
