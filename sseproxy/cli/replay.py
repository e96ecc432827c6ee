"""`sseproxy replay`."""

from pathlib import Path

import click


@click.command()
@click.argument("path", metavar="CAPTURE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", is_flag=True, help="Print only the bytes that the client would get.")
def replay(path: Path, output: bool) -> None:
    """Run a captured request through the gate again, offline."""
    from sseproxy.cli.rerun import client_bytes, load, report  # it loads requests, which `--help` should not

    try:
        capture = load(path)
        if output:
            click.echo(client_bytes(capture), nl=False)
        else:
            click.echo("\n".join(map(_printable, report(capture))))
    except (OSError, ValueError) as error:
        raise click.ClickException(_printable(f"{path} cannot be replayed: {error}")) from None


def _printable(text: str) -> str:
    """A capture may come from a stranger, so its control characters are shown, not obeyed."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
