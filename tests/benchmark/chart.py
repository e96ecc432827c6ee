"""Draws the CPU table as an SVG chart: each gateway's cost as a multiple of the plain loop's."""

from html import escape
from statistics import mean

from tests.benchmark.cpu import WORK
from tests.benchmark.report import cell
from tests.benchmark.rig import PLAIN

WIDTH, LEFT, LONGEST, ROW = 760, 330, 290, 22
INK, FAINT, PAPER = "#1f2328", "#59636e", "#ffffff"
COLOURS = {"sseproxy": "#0b62c4", "sseproxy, translating": "#6cb0f5", PLAIN: "#8c959f"}
OTHER_COLOUR = "#d4801a"


def draw(table):
    """It brings its own background, since an image cannot see the colour of the page around it."""
    groups = {work: means(table, work) for work in WORK}
    ratios = [value / group[PLAIN] for group in groups.values() if PLAIN in group for value in group.values()]
    unit = LONGEST / max(ratios, default=1)
    parts = [
        text(24, 36, "CPU time beside a plain forwarding loop", 'font-size="18" font-weight="600"'),
        text(24, 58, "Mean over the pairs of formats. Shorter is better.", f'fill="{FAINT}"'),
    ]
    y = 82
    for work, group in groups.items():
        if PLAIN not in group:
            continue
        parts.append(text(24, y + 13, work, 'font-weight="600"'))
        for name, value in group.items():
            ratio, colour = value / group[PLAIN], COLOURS.get(name, OTHER_COLOUR)
            parts += [
                text(LEFT - 10, y + 13, name, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y}" width="{ratio * unit:.1f}" height="{ROW - 5}" rx="2" fill="{colour}"/>',
                text(LEFT + ratio * unit + 8, y + 13, f"{ratio:.2f}\N{MULTIPLICATION SIGN} ({cell(value)} µs)"),
            ]
            y += ROW
        y += 18
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" '
            f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">',
            "<title>CPU time of each gateway as a multiple of a plain forwarding loop's</title>",
            f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{y - 1}" rx="8" fill="{PAPER}" stroke="#d1d9e0"/>',
            *parts,
            "</svg>\n",
        ]
    )


def means(table, work):
    found = {name: [] for name in COLOURS}
    for row in table.rows:
        client, provider, gateway = row[:3]
        if isinstance(value := row[table.columns.index(work)], float):
            found.setdefault(gateway if client == provider else f"{gateway}, translating", []).append(value)
    return {name: mean(values) for name, values in found.items() if values}


def text(x, y, words, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'
