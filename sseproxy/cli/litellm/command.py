"""The `import-litellm` command, which prints the converted tables as TOML in the layout of the manual."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from sseproxy.core.errors import ConfigError, needs_extra
from sseproxy.core.jsontext import Json

_NESTED_TABLES = ("providers", "keys", "prices")


@click.command("import-litellm")
@click.argument("file", type=click.Path(path_type=Path))
def import_litellm(file: Path) -> None:
    """Print a LiteLLM config.yaml as TOML. What has no counterpart is listed on standard error."""
    if not (find_spec("yaml") and find_spec("tomlkit")):
        raise click.ClickException(f"this {needs_extra('litellm')}")
    from sseproxy.cli.litellm.models import convert
    from sseproxy.cli.litellm.reader import ConfigReader

    reader = ConfigReader()
    try:
        tables = convert(reader.read(file))
    except ConfigError as error:
        raise click.ClickException(reader.scrubbed(f"{file}: {error}")) from None
    if tables["providers"]:
        text = as_toml(tables)
        if (scrubbed := reader.scrubbed(text)) != text:
            reader.note(file.name, "an address or name holds a key, and has its variable's name instead; put it back")
        click.echo(scrubbed.encode(errors="replace"), nl=False)  # UTF-8 in any terminal
    for note in reader.report():
        click.echo(reader.scrubbed(note), err=True)
    if not tables["providers"]:
        raise click.ClickException(f"{file}: nothing under model_list could be carried over")


def as_toml(tables: dict[str, Json]) -> str:
    """Each setting takes one line. A heading for a model would move it, and the order of patterns matters."""
    import tomlkit

    def inline(value: Any) -> Any:
        if isinstance(value, list):
            return [inline(each) for each in value]
        if not isinstance(value, dict):
            return value
        table = tomlkit.inline_table()
        table.update(settings(value))
        return table

    def settings(table: Json) -> Json:
        return {name: inline(value) for name, value in table.items()}

    document = {
        name: {each: settings(entry) for each, entry in table.items()} if name in _NESTED_TABLES else settings(table)
        for name, table in tables.items()
        if table
    }
    return tomlkit.dumps(document)
