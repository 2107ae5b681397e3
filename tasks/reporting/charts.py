"""Charts as SVG, for Prefect's artifacts and the HTML report, which recolours them by their classes."""

import math
from collections.abc import Callable, Sequence
from html import escape

from tasks.reporting.views import HeatMap, LineChart

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 300, 70, 20, 30, 45
_NARROW_WIDTH = 360
_COLOURS = ("#3b82f6", "#ea580c", "#16a34a", "#a855f7", "#ef4444", "#0891b2", "#b7791f", "#ec4899", "#7b8494")
_DASHES = ("none", "6 3", "2 3")
_MOST_POINTS = 800
_MOST_LABELS = 48
_CELL_WIDTH, _CELL_HEIGHT, _FAR = 48, 22, 0.3


def draw(view: LineChart | HeatMap, narrow: bool = False) -> str:
    """A `narrow` line chart is for a phone, on which the usual one's text would shrink by half."""
    if isinstance(view, HeatMap):
        return _pairs(view) if view.usual is None else _grid(view, view.usual)
    return _line_chart(view, _NARROW_WIDTH if narrow else _WIDTH)


def _svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="sans-serif" font-size="12" role="img">'
        f'<title>{escape(title)}</title><rect class="paper" width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, anchor: str = "middle", fill: str = "", turn: int = 0) -> str:
    place = f"translate({x:.1f} {y:.1f}) rotate({turn})"
    paint = f'fill="{fill}"' if fill else 'class="ink" fill="#333"'
    return f'<text transform="{place}" text-anchor="{anchor}" {paint}>{escape(text)}</text>'


def _axis(
    values: Sequence[float], start: float, end: float, marks: int = 6
) -> tuple[Callable[[float], float], list[float]]:
    """The map from values to pixels, and round values to mark."""
    low, high = min(values, default=0), max(values, default=1)
    high = high if high > low else low + 1
    rough = (high - low) / marks
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return lambda value: start + (value - low) / (high - low) * (end - start), ticks


def _line_chart(chart: LineChart, across: int) -> str:
    series = {name: [p for p in points if math.isfinite(p[1])] for name, points in chart.series.items()}
    everything = [point for points in series.values() for point in points]
    to_x, x_ticks = _axis([x for x, _ in everything], _LEFT, across - _RIGHT, across // 120 + 1)
    to_y, y_ticks = _axis([y for _, y in everything], _HEIGHT - _BOTTOM, _TOP)
    parts = [_text(across / 2, _HEIGHT - 8, chart.x_label), _text(14, _HEIGHT / 2, chart.y_label, turn=-90)]
    parts += [_text(to_x(tick), _HEIGHT - _BOTTOM + 18, f"{tick:,.8g}") for tick in x_ticks]
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {to_y(tick):.1f}H{across - _RIGHT}" stroke="#e5e7eb"/>')
        parts.append(_text(_LEFT - 6, to_y(tick) + 4, f"{tick:,.8g}", "end"))
    left, row = _LEFT, 0
    for index, (name, points) in enumerate(series.items()):
        colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]
        stroke = f'stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"'
        pixels = [(to_x(x), to_y(y)) for x, y in points[:: 1 + len(points) // _MOST_POINTS]]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in pixels)
        parts.append(f'<polyline points="{path}" fill="none" {stroke}/>')
        if len(pixels) < 30:
            parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in pixels]
        if left + (width := 44 + 7 * len(name)) > across and left > _LEFT:
            left, row = _LEFT, row + 1
        y = _HEIGHT + 12 + 18 * row
        parts += [f'<path d="M{left} {y - 4}h20" {stroke}/>', _text(left + 26, y, name, "start", colour)]
        left += width
    return _svg(across, _HEIGHT + 22 + 18 * row, chart.title, parts)


def _pairs(heat_map: HeatMap) -> str:
    names = sorted({name for row, column, _ in heat_map.cells for name in (row, column)})
    size = min(40.0, 640 / max(1, len(names)))
    margin = 16 + 7 * max(map(len, names), default=0)
    offsets = {name: margin + index * size for index, name in enumerate(names)}
    best = max((value for _, _, value in heat_map.cells), default=0) or 1
    side = size * len(names)
    square = f'x="{margin}" y="{margin}" width="{side:.1f}" height="{side:.1f}"'
    parts = [f'<rect class="blank" {square} fill="#f3f4f6"/>']
    for name in names[:: 1 + len(names) // _MOST_LABELS]:
        parts.append(_text(margin - 6, offsets[name] + size / 2 + 4, name, "end"))
        parts.append(_text(offsets[name] + size / 2 + 4, margin - 6, name, "start", turn=-90))
    for row, column, value in heat_map.cells:
        x, y, drawn = offsets[column], offsets[row], max(size, 3)
        hue = 120 * max(0.0, 2 * value / best - 1)
        tip = escape(f"{row} and {column}: {value:.1f} {heat_map.unit}")
        parts.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{drawn:.1f}" height="{drawn:.1f}" '
            f'fill="hsl({hue:.0f},65%,62%)"><title>{tip}</title></rect>'
        )
        if size >= 28:
            parts.append(_text(x + size / 2, y + size / 2 + 4, f"{value:.3g}", fill="#111"))
    key = f"Green: {best:.3g} {heat_map.unit}. Red: half of that or less. Grey: not measured."
    parts.append(_text(8, margin + side + 20, key, "start"))
    return _svg(max(440, margin + side + 10), margin + side + 30, heat_map.title, parts)


def _grid(heat_map: HeatMap, usual: float) -> str:
    rows = list(dict.fromkeys(row for row, _, _ in heat_map.cells))
    columns = sorted({column for _, column, _ in heat_map.cells}, key=lambda name: (len(name), name))
    margin = 16 + 7 * max(map(len, rows), default=0)
    lefts = {name: margin + index * _CELL_WIDTH for index, name in enumerate(columns)}
    tops = {name: (1 + index) * _CELL_HEIGHT for index, name in enumerate(rows)}
    parts = [_text(left + _CELL_WIDTH / 2, 15, name) for name, left in lefts.items()]
    parts += [_text(margin - 6, top + 15, name, "end") for name, top in tops.items()]
    for row, column, value in heat_map.cells:
        hue = 120 * max(0.0, 1 - abs(value - usual) / (_FAR * usual or 1))
        parts.append(
            f'<rect x="{lefts[column]}" y="{tops[row]}" width="{_CELL_WIDTH - 1}" '
            f'height="{_CELL_HEIGHT - 1}" fill="hsl({hue:.0f},65%,62%)"/>'
        )
        parts.append(_text(lefts[column] + _CELL_WIDTH / 2, tops[row] + 15, f"{value:.0f}", fill="#111"))
    bottom = (1 + len(rows)) * _CELL_HEIGHT
    key = f"Green: the median, {usual:.0f} {heat_map.unit}. Red: {_FAR:.0%} or more from it."
    parts.append(_text(8, bottom + 18, key, "start"))
    return _svg(max(440, margin + len(columns) * _CELL_WIDTH + 10), bottom + 28, heat_map.title, parts)
