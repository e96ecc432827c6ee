"""The variables that a configuration may name: the process's own, over those of `env_file`."""

from collections.abc import Mapping
from io import StringIO
from pathlib import Path

from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError


def variables(server: Server, folder: Path, own: Mapping[str, str]) -> dict[str, str]:
    """An empty variable counts as unset, since that is how Compose passes on one that it lacks."""
    found = [*_from_file(server, folder).items(), *own.items()]
    return {name: value.strip() for name, value in found if value and value.strip()}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}); check the path") from None
    except ValueError:
        raise ConfigError("is not UTF-8 text; save it as UTF-8") from None


def _from_file(server: Server, folder: Path) -> Mapping[str, str | None]:
    if server.env_file is None:
        return {}
    from dotenv import dotenv_values

    try:
        return dotenv_values(stream=StringIO(read_text(folder / Path(server.env_file).expanduser())))
    except ConfigError as error:
        raise ConfigError(f"server.env_file: {server.env_file} {error}") from None
