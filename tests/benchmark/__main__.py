"""Measures `sseproxy serve` beside a plain forwarding loop and the provider called directly, and prints Markdown.

By default the SECTIONS are summary, on-cut, keys and overload, which take under 3 minutes. The details are in cpu,
delay, growth, memory, capacity, library and kept, which take about 15. Each runs alone, and `all` runs every one.
Every answer is checked. A wrong one gives `failed` for a figure, and exit code 1; capacity counts them instead.

To add another gateway, start it with a provider of each format at http://127.0.0.1:PORT, and give
--other and --provider-port. The formats are openai, responses, anthropic and gemini.
"""

import signal
import sys
from pathlib import Path

import click

from tests.benchmark import capacity, chart, cpu, delay, features, growth, kept, library, memory, overload, summary
from tests.benchmark.processes import Theft
from tests.benchmark.report import FAILED, machine
from tests.benchmark.rig import MODEL, PLAIN, Gateway, Rig, Scale

CONCLUSIONS = {"summary": summary.run, "on-cut": features.on_cut, "keys": features.keys, "overload": overload.run}
DETAILS = {"cpu": cpu, "delay": delay, "growth": growth, "memory": memory, "capacity": capacity, "library": library}
DETAILS |= {"kept": kept}
SECTIONS = CONCLUSIONS | {name: module.run for name, module in DETAILS.items()}
SCALES = {
    "full": Scale(),
    "quick": Scale(work=0.1, length=0.25, settle=0.1),
    "smoke": Scale(work=0.001, length=0.008, streams=0.01, settle=0),
}


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice([*SECTIONS, "all"]), metavar="[SECTIONS]...")
@click.option("--quick", "scale", flag_value="quick", help="Less work, for rough figures.")
@click.option("--smoke", "scale", flag_value="smoke", hidden=True)
@click.option("--rounds", type=click.IntRange(1), default=1, help="Take the median of this many for CPU and growth.")
@click.option("--chart", "chart_file", type=click.Path(dir_okay=False, path_type=Path), help="Draw cpu as SVG.")
@click.option("--provider-port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="Any by default.")
@click.option("--other", metavar="URL", help="Another gateway, without /v1.")
@click.option("--other-name", default="other", help="Its name in the tables.")
@click.option("--other-pid", type=int, help="Its top process, for CPU and memory.")
@click.option("--other-model", default=MODEL, show_default=True, help="Its model name for a provider of each format.")
@click.option("--other-header", multiple=True, metavar="'NAME: VALUE'", help="A header that it needs; repeatable.")
def main(sections, scale, rounds, chart_file, provider_port, **other):
    sections = dict.fromkeys(SECTIONS if "all" in sections else sections or CONCLUSIONS)
    if "capacity" in sections:
        sections.pop("overload", None)  # it is a part of that
    if sys.platform != "linux":
        raise click.UsageError("The benchmark reads /proc, so it needs Linux.")
    if chart_file and ("cpu" not in sections or not chart_file.parent.is_dir()):
        raise click.UsageError("--chart needs the cpu section, and a folder that exists.")
    gateway = other_gateway(provider_port, **other) if other["other"] else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    print(f"Measured on {machine()}.{f' Scale: {scale}.' if scale else ''}\n")
    failed, theft = False, Theft()
    with Rig(SCALES[scale or "full"]._replace(rounds=rounds), gateway, provider_port) as rig:
        for table in (table for name in sections for table in SECTIONS[name](rig)):
            print(table.markdown(), flush=True)
            if (share := theft.since_last_look()) > 0.02:
                print(f"The host gave {share:.0%} of the CPU time to other machines meanwhile. Measure again.\n")
            failed |= any(FAILED in row for row in table.rows)
            if chart_file and table.title == cpu.TITLE:
                chart_file.write_text(chart.draw(table), encoding="utf-8")
    sys.exit(failed)


def other_gateway(provider_port, other, other_name, other_pid, other_model, other_header):
    if not other.startswith("http://") or not provider_port:
        raise click.UsageError("--other needs an http:// URL, and the --provider-port that this gateway calls.")
    if other_name in ("sseproxy", "direct", PLAIN):
        raise click.UsageError(f"--other-name {other_name} is taken.")
    if other_pid and not Path(f"/proc/{other_pid}").exists():
        raise click.UsageError(f"--other-pid {other_pid} is not running.")
    headers = {name.lower(): value.strip() for name, _, value in (header.partition(":") for header in other_header)}
    return Gateway(other_name, other, other_pid, other_model, headers)


if __name__ == "__main__":
    main(prog_name="python -m tests.benchmark")
