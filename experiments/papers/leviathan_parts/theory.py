"""This module makes Table 1 and Figures 2 to 4 of Leviathan et al. from the closed forms."""

import math

import numpy as np
from common import plot_style
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup
from matplotlib.figure import Figure

from specjax import ledger

SOURCE = "Leviathan et al. (arXiv 2211.17192)"
ALPHAS = np.linspace(0.5, 0.9, 81).round(3).tolist()
ALPHA, GAMMA = "\N{GREEK SMALL LETTER ALPHA}", "\N{GREEK SMALL LETTER GAMMA}"

# The paper's rows: alpha, gamma, and the factors by which operations and speed grow.
TABLE_1 = [
    (0.6, 2, 1.53, 1.96),
    (0.7, 3, 1.58, 2.53),
    (0.8, 2, 1.23, 2.44),
    (0.8, 5, 1.63, 3.69),
    (0.9, 2, 1.11, 2.71),
    (0.9, 10, 1.60, 6.86),
]


def _point(alpha: float, gamma: int) -> dict[str, float]:
    """Returns the growth in operations and the speed-up, for a draft that costs nothing."""
    figures = {"operations": ledger.operations, "speed": ledger.speedup}
    return {"alpha": alpha, "gamma": gamma} | {n: f(alpha, gamma, 0) for n, f in figures.items()}


def table_1(_: Setup) -> Measured:
    """Returns our values for the rows of the paper's Table 1, beside the printed ones."""
    rows = [
        _point(alpha, gamma) | {"published_operations": operations, "published_speed": speed}
        for alpha, gamma, operations, speed in TABLE_1
    ]
    return rows, f"From sj.ledger, with a draft that costs nothing. Published: Table 1 of {SOURCE}."


def draw_table_1(rows: Rows) -> Figure:
    """Draws our values and the paper's as a table."""
    columns = {"alpha": (ALPHA, ".1f"), "gamma": (GAMMA, "g")}
    for name in "operations", "speed":
        columns |= {
            name: (f"{name},\nours", ".2f"),
            f"published_{name}": (f"{name},\npaper", ".2f"),
        }
    return plot_style.table(rows, columns)


def figure_2(_: Setup) -> Measured:
    """Returns the expected tokens per round for each alpha and gamma."""
    rows = [
        {"gamma": gamma, "alpha": alpha, "tokens": ledger.expected_tokens(alpha, gamma)}
        for gamma in (1, 3, 5, 7, math.inf)
        for alpha in ALPHAS
    ]
    return rows, f"From sj.ledger.expected_tokens, after Figure 2 of {SOURCE}."


def draw_figure_2(rows: Rows) -> Figure:
    """Draws the tokens per round against alpha."""
    figure, (axes,) = plot_style.panels()
    for gamma, own, look in plot_style.series(rows, "gamma"):
        label = f"{GAMMA} = {gamma:g}".replace("inf", "\N{INFINITY}")
        axes.plot(own["alpha"], own["tokens"], label=label, markevery=10, **look)
    axes.axhline(1, color=plot_style.GREY, linestyle="--", label="plain decoding")
    axes.set(xlabel=f"acceptance rate {ALPHA}", ylabel="expected tokens per round", ylim=(0, None))
    axes.legend()
    return figure


def figure_3(_: Setup) -> Measured:
    """Returns the best gamma for each alpha and cost ratio c."""
    rows = [
        {"c": c, "alpha": alpha, "best_gamma": ledger.best_k(alpha, c)}
        for c in (0.01, 0.02, 0.05, 0.1)
        for alpha in ALPHAS
    ]
    how = "From sj.ledger.best_k. A draft costs c passes of the target."
    return rows, f"{how} After Figure 3 of {SOURCE}."


def draw_figure_3(rows: Rows) -> Figure:
    """Draws the best gamma against alpha."""
    figure, (axes,) = plot_style.panels()
    for c, own, look in plot_style.series(rows, "c"):
        axes.step(
            own["alpha"], own["best_gamma"], where="mid", label=f"c = {c}", markevery=10, **look
        )
    axes.set(xlabel=f"acceptance rate {ALPHA}", ylabel=f"best {GAMMA}", ylim=(0, None))
    axes.legend()
    return figure


def figure_4(_: Setup) -> Measured:
    """Returns the speed-up and the growth in operations for each alpha and gamma."""
    rows = [_point(alpha, gamma) for gamma in (1, 3, 5, 7, 10) for alpha in ALPHAS]
    return rows, f"From sj.ledger, with a draft that costs nothing. After Figure 4 of {SOURCE}."


def draw_figure_4(rows: Rows) -> Figure:
    """Draws the speed-up and the growth in operations against alpha."""
    figure, (axes,) = plot_style.panels()
    for gamma, own, look in plot_style.series(rows, "gamma"):
        look |= {"markevery": 10}
        axes.plot(own["alpha"], own["speed"], label=f"{GAMMA} = {gamma:g}", **look)
        axes.plot(own["alpha"], own["operations"], ":", markerfacecolor="white", **look)
    axes.plot([], [], "-", color=plot_style.GREY, label="speed")
    axes.plot([], [], ":", color=plot_style.GREY, label="operations")
    axes.set(xlabel=f"acceptance rate {ALPHA}", ylabel="factor over plain decoding")
    figure.legend(loc="outside right center")
    return figure


EXHIBITS = [
    Exhibit("leviathan-table-1", "Speed and arithmetic", table_1, draw_table_1),
    Exhibit("leviathan-figure-2", "Tokens per round", figure_2, draw_figure_2),
    Exhibit("leviathan-figure-3", "The best number of drafts", figure_3, draw_figure_3),
    Exhibit("leviathan-figure-4", "Speed against arithmetic", figure_4, draw_figure_4),
]
