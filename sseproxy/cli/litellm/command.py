"""The `import-litellm` command, which prints the converted tables as TOML in the layout of the manual."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import Json

_NESTED_TABLES = ("providers", "keys", "prices")


@click.command("import-litellm")
@click.argument("file", type=click.Path(path_type=Path))
def import_litellm(file: Path) -> None:
    """Print a LiteLLM config.yaml as TOML. What has no counterpart is listed on standard error."""
    if not find_spec("yaml"):
        raise click.ClickException("this needs a further package; run pip install 'sseproxy[litellm]'")
    from sseproxy.cli.litellm.models import convert
    from sseproxy.cli.litellm.reader import ConfigReader

    reader = ConfigReader()
    try:
        tables = convert(reader.read(file))
    except ConfigError as error:
        raise click.ClickException(reader.scrubbed(f"{file}: {error}")) from None
    if tables["providers"]:
        click.echo(reader.scrubbed(as_toml(tables)).encode(errors="replace"), nl=False)  # UTF-8 in any terminal
    for note in reader.report():
        click.echo(reader.scrubbed(note), err=True)
    if not tables["providers"]:
        raise click.ClickException(f"{file}: nothing under model_list could be carried over")


def as_toml(tables: dict[str, Json]) -> str:
    blocks = []
    for name, table in tables.items():
        if name in _NESTED_TABLES:
            blocks += [_block(f"{name}.{_key(each)}", entry) for each, entry in table.items()]
        elif table:
            blocks.append(_block(name, table))
    return "\n".join(blocks)


def _block(heading: str, table: Json) -> str:
    return f"[{heading}]\n" + "".join(f"{_key(name)} = {_value(value)}\n" for name, value in table.items())


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(name)} = {_value(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
