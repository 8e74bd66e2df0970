"""An SVG of speed-ups by size, with a panel for each collective and a mark for each cell."""

import math
from collections.abc import Sequence

from cells import BOUNDS
from ranking import Result
from tables import size_label

# Told apart with any colour vision.
COLOURS = {
    "Open MPI": "#0072b2",
    "MPICH": "#d55e00",
    "Intel MPI": "#009e73",
    "oneCCL": "#cc79a7",
    "UCC": "#e69f00",
}
TICKS = [0.5, 1, 2, 4, 8]
SIZE_TICKS = [16, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
WIDTH, HEIGHT, LEFT, TOP, ACROSS = 160, 220, 46, 78, 178


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def share(value: float, scale: Sequence[float]) -> float:
    return min(max(math.log(max(value, 1e-9) / scale[0], scale[-1] / scale[0]), -0.03), 1.03)


def height_of(gain: float) -> float:
    return HEIGHT * (1 - share(gain, TICKS))


def panel(results: Sequence[Result], collective: str) -> list[str]:
    parts = [text(WIDTH / 2, -9, collective, 'text-anchor="middle"')]
    for tick in TICKS:
        stroke = "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M0 {height_of(tick):.0f}h{WIDTH}" stroke="{stroke}"/>')
    for size in SIZE_TICKS:
        x = WIDTH * share(size, BOUNDS)
        place = f'transform="translate({x + 4:.0f} {HEIGHT + 13}) rotate(-40)"'
        parts.append(text(0, 0, size_label(size), f'{place} text-anchor="end" font-size="10"'))
    return parts + [
        mark(WIDTH * share(it.cell.size, BOUNDS), height_of(it.gain), it.peer, it.cell.is_fresh)
        for it in results
        if it.cell.call == collective
    ]


def mark(x: float, y: float, peer: str, is_ring: bool) -> str:
    colour = COLOURS.get(peer, "#555")
    fill = "none" if is_ring else colour
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="2.5" fill="{fill}" stroke="{colour}"/>'


def draw(results: Sequence[Result], collectives: Sequence[str]) -> str:
    width, height = LEFT + ACROSS * max(len(collectives), 5), TOP + HEIGHT + 50
    title = "The fastest peer's time over anyccl's, at 2 ranks. Above 1x, anyccl is faster."
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts.append(text(LEFT, 22, title, 'font-size="14" font-weight="bold"'))
    for nth, (peer, colour) in enumerate(COLOURS.items()):
        parts.append(text(width - 400 + 80 * nth, 44, peer, f'fill="{colour}" font-weight="bold"'))
    for nth, words in enumerate(["Untouched inputs", "Fresh inputs"]):
        parts.append(mark(LEFT + 140 * nth + 3, 40, "", is_ring=nth > 0))
        parts.append(text(LEFT + 140 * nth + 12, 44, words, 'fill="#555"'))
    for tick in TICKS:
        parts.append(text(LEFT - 6, TOP + height_of(tick) + 4, f"{tick}x", 'text-anchor="end"'))
    for column, collective in enumerate(collectives):
        parts.append(f'<g transform="translate({LEFT + ACROSS * column} {TOP})">')
        parts += [*panel(results, collective), "</g>"]
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" role="img"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}><title>{title}</title>'
    return "\n".join([opening, *parts, "</svg>\n"])
