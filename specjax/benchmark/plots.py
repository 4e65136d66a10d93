"""A benchmark's figures. Lines differ in marker as well as in colour, which is Okabe and Ito's."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from specjax.benchmark.records import AXES, Setting
from specjax.benchmark.summary import Interval, Row, fastest_by
from specjax.support.console import visible

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX*"
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 10,
}
_SPEEDUP = "speed-up over plain decoding"
_NAMES = {"k": "k", "batch_size": "batch size", "temperature": "temperature"}
_NAMES |= {"context": "prompt length in tokens"}

_Looks = dict[str, dict[str, Any]]


def draw(rows: Sequence[Row], scorer: str | None) -> dict[str, Figure]:
    """By title. What a figure does not vary is at the first point, and at each method's best k."""
    methods = {row.setting.method: row.setting for row in rows if not row.setting.is_plain}
    cycles = zip(methods.values(), itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    looks = {
        setting.method: {"color": colour, "marker": marker, "label": _label_at_any_k(setting)}
        for setting, colour, marker in cycles
    }
    here = [row for row in rows if row.setting.point == rows[0].setting.point]
    best = fastest_by((r for r in here if r.category is None), "method")
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figures = {"Speed-up by category": _categories(here, best, looks)}
        figures |= dict(_sweeps([row for row in rows if row.category is None], looks))
        if drafting := [row for row in best if row.setting.depth]:
            figures["Acceptance"] = _acceptance(drafting, looks)
        if scored := [row for row in here if row.category is None and row.score]:
            figures["Quality against speed"] = _quality(scored, scorer or "", looks)
        for figure in figures.values():
            figure.draw_without_rendering()  # ticks are made late, and must get this style
    return figures


def _categories(rows: Sequence[Row], best: Sequence[Row], looks: _Looks) -> Figure:
    names = list(dict.fromkeys(row.category for row in rows))
    figure, (axes,) = _canvas(height=min(30, 1.4 + len(names) * (0.2 + 0.13 * len(best))))
    for i, setting in enumerate(row.setting for row in best):
        gains = [row.speedup for row in rows if row.setting == setting]
        places = np.arange(len(names)) + 0.7 * ((i + 0.5) / len(best) - 0.5)
        look = _look_at_its_k(setting, looks)
        axes.errorbar(_values(gains), places, xerr=_errors(gains), linestyle="", **look)
    for place in range(0, len(names), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f0f0f0", linewidth=0, zorder=0)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(names)), ["all" if n is None else _label(n) for n in names])
    axes.set(xlabel=_SPEEDUP, ylabel="category", ylim=(len(names) - 0.5, -0.5))
    return _with_legend(figure)


def _sweeps(rows: Sequence[Row], looks: _Looks) -> Iterator[tuple[str, Figure]]:
    first = rows[0].setting
    for axis, name in _NAMES.items():
        held = [other for other in AXES if other != axis]
        swept = (row for row in rows if isinstance(getattr(row.setting, axis), int | float))
        here = (r for r in swept if all(vars(r.setting)[a] == vars(first)[a] for a in held))
        along = fastest_by(here, "method", axis)
        if len(ticks := sorted({getattr(row.setting, axis) for row in along})) < 2:
            continue
        figure, (axes,) = _canvas()
        for method, look in looks.items():
            own = {getattr(r.setting, axis): r.speedup for r in along if r.setting.method == method}
            if gains := [own[x] for x in sorted(own)]:
                axes.errorbar(sorted(own), _values(gains), _errors(gains), **look)
        axes.axhline(1, color="grey", linewidth=1)
        if axis in ("batch_size", "context"):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set(xlabel=name, ylabel=_SPEEDUP)
        yield f"Speed-up against {name}", _with_legend(figure)


def _acceptance(rows: Sequence[Row], looks: _Looks) -> Figure:
    figure, (rates, lengths) = _canvas(2)
    for i, row in enumerate(rows):
        look = _look_at_its_k(row.setting, looks)
        shares = np.array(row.counts.histogram) / row.counts.rounds
        values = np.array(row.acceptance, float)
        rates.plot(1 + np.arange(len(values)), values, **look)
        places = np.arange(len(shares)) + 0.8 * ((i + 0.5) / len(rows) - 0.5)
        lengths.bar(places, shares, 0.8 / len(rows), color=look["color"])
    rates.set(xlabel="position in the draft", ylabel="accepted, if reached", ylim=(0, 1.05))
    lengths.set(xlabel="drafts accepted in a round", ylabel="share of rounds")
    for axes in rates, lengths:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _with_legend(figure)


def _quality(rows: Sequence[Row], scorer: str, looks: _Looks) -> Figure:
    figure, (axes,) = _canvas()
    for method in dict.fromkeys(row.setting.method for row in rows):
        own = [row for row in rows if row.setting.method == method]
        gains, scores = [r.speedup for r in own], [r.score for r in own if r.score]
        look: dict[str, Any] = {"linestyle": "", "color": "grey", "marker": "h"}
        look |= looks.get(method, {"label": method})
        look |= {} if own[0].setting.exact else {"markerfacecolor": "white"}
        axes.errorbar(_values(gains), _values(scores), _errors(scores), _errors(gains), **look)
    axes.set(xlabel=_SPEEDUP, ylabel=f"score: {_label(scorer)}")
    return _with_legend(figure)


def _canvas(panels: int = 1, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    figure = Figure((8.5, height), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def _with_legend(figure: Figure) -> Figure:
    figure.legend(loc="outside right upper")
    return figure


def _look_at_its_k(setting: Setting, looks: _Looks) -> dict[str, Any]:
    return looks[setting.method] | {"label": _label(setting.label)}


def _label_at_any_k(setting: Setting) -> str:
    return _label(dataclasses.replace(setting, k=None).label)


def _label(text: str) -> str:
    """Matplotlib hides a label that begins with an underscore."""
    text = "\n".join(textwrap.wrap(visible(text), 28, max_lines=3, placeholder="..."))
    return f" {text}" if text.startswith("_") else text


def _values(intervals: Sequence[Interval]) -> list[float]:
    return [each.value for each in intervals]


def _errors(intervals: Sequence[Interval]) -> np.ndarray:
    values, lows, highs = np.array([[*vars(each).values()] for each in intervals], float).T
    return np.nan_to_num(np.maximum([values - lows, highs - values], 0))
