"""The figures as a bar chart in SVG. Each group has a scale of its own."""

from itertools import groupby
from xml.sax.saxutils import escape

from benchmarks.harness import BARE, OURS, Figure

WIDTH, LABELS, BARS, ROW = 720, 130, 470, 18
COLOURS = {OURS: "#2563eb", BARE: "#cbd5e1"}
PEER_COLOUR = "#f59e0b"


def svg_chart(figures: list[Figure]) -> str:
    parts = []
    y = 0
    for (store, workload), grouped in groupby(figures, lambda each: (each.store, each.workload)):
        group = list(grouped)
        scale = BARS / max(figure.fastest for figure in group)
        y += ROW + 10
        parts.append(_text(10, y, f"{store}: {workload.lower()}", 'font-weight="bold"'))
        for figure in group:
            y += ROW
            colour = COLOURS.get(figure.contender, PEER_COLOUR)
            low, high = LABELS + figure.slowest * scale, LABELS + figure.fastest * scale
            parts += [
                _text(LABELS - 8, y, figure.contender, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 11}" width="{figure.rate * scale:.1f}" height="13" '
                f'fill="{colour}"/>',
                f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#0f172a"/>',
                _text(high + 6, y, f"{figure.rate:,.0f}/s"),
            ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + ROW}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(words)}</text>'
