"""`sseproxy demo`."""

import click


@click.command()
@click.option("--serve", is_flag=True, help="Stay up, to try with curl or an SDK.")
@click.option("--port", type=click.IntRange(0, 65535), help="The port for --serve.  [default: 8787]")
def demo(serve: bool, port: int | None) -> None:
    """Show the gateway at work on a scripted, faulty provider.

    Needs no key and no network, and writes no file.
    """
    from sseproxy.cli.demo.scenes import show, stay_up

    if serve:
        stay_up(8787 if port is None else port)
    elif port is not None:
        raise click.UsageError("--port needs --serve")
    else:
        show()
