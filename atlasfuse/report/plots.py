"""Box plots and Bland-Altman plots as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.evaluate.agreement import Agreement
from atlasfuse.evaluate.columns import size_text
from atlasfuse.report.page import Html, tag

_WIDTH, _ROW, _TOP = 500, 20, 24
_LONGEST_NAME, _MOST_DOTS = 30, 40
_INK, _FILL, _FAILED, _GRID = "#1f5fa8", "#d6e6f7", "#c62828", "#e3e8ee"


def box_plot(title: str, groups: Sequence[tuple[str, Iterable[float]]]) -> Html:
    """One row for each named group: quartiles, median, whiskers within 1.5 IQR, and the values as dots.

    Infinite values are counted at the end of their row, and pull the quartiles toward it.
    """
    samples = [np.sort([value for value in values if not math.isnan(value)]) for _, values in groups]
    ticks = _ticks(np.concatenate([[], *samples]))
    names = [name if len(name) <= _LONGEST_NAME else f"{name[:14]}…{name[-15:]}" for name, _ in groups]
    left, right = 14 + 6.4 * max(map(len, names), default=0), _WIDTH - 44.0
    bottom = _TOP + _ROW * len(groups)

    def place(values: Sequence[float] | Array) -> list[float]:
        return np.interp(values, (ticks[0], ticks[-1]), (left, right)).tolist()

    parts = [tag("text", title, x=left, y=14, font_weight=600, font_size=13)]
    for tick, x in zip(ticks, place(ticks), strict=True):
        parts.append(tag("line", x1=x, x2=x, y1=_TOP, y2=bottom, stroke=_GRID))
        parts.append(tag("text", f"{tick:g}", x=x, y=bottom + 13, text_anchor="middle"))
    for row, (name, values) in enumerate(zip(names, samples, strict=True)):
        marks = [tag("text", name, x=left - 8, y=4, text_anchor="end"), *_box(place(values))]
        if failures := np.isinf(values).sum():
            marks.append(tag("text", f"{failures} inf", x=right + 7, y=4, fill=_FAILED))
        parts.append(tag("g", *marks, transform=f"translate(0 {_TOP + _ROW * row + _ROW // 2})"))
    return _plot(title, bottom + 20, parts)


def bland_altman(
    title: str, result: Mapping[str, float], truth: Mapping[str, float], agreement: Agreement
) -> Html:
    """Each case's difference against its mean volume, with the bias and the limits of agreement."""
    points = {case: ((result[case] + truth[case]) / 2, result[case] - truth[case]) for case in truth}
    means, differences = np.array([*points.values()]).T
    across, up = _ticks(means), _ticks(np.array([0, *agreement.limits_ml, *differences]))
    left, right, bottom = 62, _WIDTH - 92, 200

    def x(value: float) -> float:
        return float(np.interp(value, (across[0], across[-1]), (left, right)))

    def y(value: float) -> float:
        return float(np.interp(value, (up[0], up[-1]), (bottom, _TOP)))

    parts = [
        tag("text", title, x=left, y=14, font_weight=600, font_size=13),
        tag("text", "mean of both, ml", x=(left + right) / 2, y=bottom + 28, text_anchor="middle"),
        tag("text", "result - truth, ml", transform="translate(11 112) rotate(-90)", text_anchor="middle"),
        *(tag("text", f"{tick:g}", x=x(tick), y=bottom + 14, text_anchor="middle") for tick in across),
    ]

    def line(value: float, **style: object) -> Html:
        return tag("line", x1=left, x2=right, y1=y(value), y2=y(value), **style)

    for tick in up:
        parts.append(line(tick, stroke=_GRID if tick else "#8794a3"))
        parts.append(tag("text", f"{tick:g}", x=left - 6, y=y(tick) + 4, text_anchor="end"))
    bias = y(agreement.bias_ml)
    for side, value in zip((1, 0, -1), sorted([agreement.bias_ml, *agreement.limits_ml]), strict=True):
        apart = bias + side * max(abs(y(value) - bias), 12)  # the texts do not overlap where the lines do
        text = tag("text", f"{'limit' if side else 'bias'} {size_text(value)}", x=right + 5, y=apart + 4)
        parts += line(value, stroke=_INK, stroke_dasharray="5 3" if side else None), text
    for case, (mean, change) in points.items():
        parts.append(tag("circle", tag("title", case), cx=x(mean), cy=y(change), r=2.8, fill_opacity=0.55))
    return _plot(f"Bland-Altman plot of {title}", bottom + 36, parts)


def _plot(title: str, height: int, parts: Iterable[Html]) -> Html:
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", class_="plot", role="img", aria_label=title)


def _box(places: Sequence[float]) -> list[Html]:
    if len(places) < 2:
        return [tag("circle", cx=x, r=3.5, fill=_INK) for x in places]
    low, median, high = np.percentile(places, (25, 50, 75)).tolist()
    reach = 1.5 * (high - low)
    usual = [x for x in places if low - reach <= x <= high + reach]
    dots = [x for x in places if len(places) <= _MOST_DOTS or not usual[0] <= x <= usual[-1]]
    if len(dots) > _MOST_DOTS:  # those that would cover each other are drawn once
        dots = list({round(x / 2): x for x in dots}.values())
    return [
        tag("line", x1=usual[0], x2=usual[-1], stroke=_INK),
        tag("rect", x=low, y=-6, width=high - low, height=12, fill=_FILL, stroke=_INK),
        tag("line", x1=median, x2=median, y1=-6, y2=6, stroke=_INK, stroke_width=2.5),
        *(tag("circle", cx=x, r=1.8, fill_opacity=0.5) for x in dots),
    ]


def _ticks(values: Array) -> list[float]:
    """Round numbers that span the finite values, with room after them if some are infinite."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if high - low <= 1e-4 * abs(high):
        low, high = sorted((0, high or 1))
    rough = (high - low) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    last = math.ceil(high / step - 1e-9) + (finite.size < values.size)
    return [index * step for index in range(math.floor(low / step + 1e-9), last + 1)]
