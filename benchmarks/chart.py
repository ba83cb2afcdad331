"""The rows with peers as one SVG. It has no background, and its colours read on white and on black."""

from collections.abc import Iterator
from html import escape

from benchmarks.processes import OURS, PEERS
from benchmarks.report import figure
from benchmarks.trials import Line

INK, ACCENT = "#747d88", "#2f7de1"
PANEL_WIDTH, NAME_WIDTH, BAR_WIDTH = 420, 92, 230
TOP, STEP, PANEL_HEIGHT = 36, 19, 118


def draw(lines: list[Line]) -> str:
    panels = [line for line in lines if line.row.has_peers and line.ratio]
    width, height = 2 * PANEL_WIDTH, TOP + (len(panels) + 1) // 2 * PANEL_HEIGHT
    caption = f"{OURS} beside the other Python SDKs. Shorter is better; each panel has its own scale."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' role="img" font-family="system-ui, DejaVu Sans, sans-serif" font-size="12" fill="{INK}">',
        f"<title>{caption}</title>",
        f'<text x="8" y="18" font-size="13">{caption}</text>',
    ]
    for index, line in enumerate(panels):
        x, y = 8 + index % 2 * PANEL_WIDTH, TOP + index // 2 * PANEL_HEIGHT
        parts += [f'<g transform="translate({x} {y})">', *_panel(line), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(line: Line) -> Iterator[str]:
    yield f'<text y="14" font-size="13" font-weight="bold">{escape(line.row.title)}</text>'
    values = {name: line.values[name] for name in (OURS, *PEERS) if name in line.values}
    for index, (name, value) in enumerate(values.items()):
        y, length = 24 + index * STEP, max(1, value / max(values.values()) * BAR_WIDTH)
        style, opacity = (f' fill="{ACCENT}" font-weight="bold"', 1) if name == OURS else ("", 0.55)
        yield (
            f'<g{style}><text y="{y + 11}">{name}</text>'
            f'<rect x="{NAME_WIDTH}" y="{y}" width="{length:.1f}" height="13" rx="2" opacity="{opacity}"/>'
            f'<text x="{NAME_WIDTH + length + 6:.1f}" y="{y + 11}">{figure(value)} {line.label}</text></g>'
        )
