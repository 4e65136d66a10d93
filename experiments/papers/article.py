"""Draws two worked examples of the ledger: acceptance by position, and the best k by batch size."""

import sys

from common import exhibits, plot_style
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup
from matplotlib.figure import Figure

from specjax.ledger import Costs, Ledger

PROFILES = {"front-loaded": [0.95, 0.9, 0.6, 0.4], "back-loaded": [0.4, 0.6, 0.9, 0.95]}
FADING = [0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55]
DRAFT, ROW, STATE, QUEUE = 0.08, 0.005, 0.03, 0.002


def profiles(_: Setup) -> Measured:
    """Returns the accepted lengths under two orders of the same four acceptance rates."""
    rows = []
    for name, rates in PROFILES.items():
        ledger = Ledger(rates)
        for a, values in enumerate(
            zip([None, *rates], ledger.survival, ledger.lengths, strict=True)
        ):
            columns = dict(zip(("rate", "survival", "share"), values, strict=True))
            rows.append({"profile": name, "a": a, **columns, "tokens": ledger.committed})
    return rows, (
        "From sj.ledger.Ledger, on the same four acceptance rates in two orders. Their mean "
        "rate is the same, but a later draft counts only if all before it were accepted."
    )


def draw_profiles(rows: Rows) -> Figure:
    """Draws each profile's rates, survival function and histogram of accepted lengths."""
    figure, (rates, survival, shares) = plot_style.panels(3, 10, 3.4)
    for i, (name, own, look) in enumerate(plot_style.series(rows, "profile")):
        label = f"{name}: {own['tokens'][0]:.4f} tokens per round"
        rates.plot(own["a"], own["rate"], label=label, **look)
        survival.plot(own["a"], own["survival"], **look)
        shares.bar(
            own["a"] + 0.4 * i - 0.2,
            own["share"],
            0.4,
            color=look["color"],
            hatch="//" * i,
            edgecolor="white",
        )
    rates.set(xlabel="position", ylabel="accepted, if reached", ylim=(0, 1.05), xticks=own["a"][1:])
    survival.set(xlabel="j", ylabel="P(at least j accepted)", ylim=(0, 1.05), xticks=own["a"])
    shares.set(xlabel="drafts accepted", ylabel="share of rounds", xticks=own["a"])
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def optimum(_: Setup) -> Measured:
    """Returns the speed-up and the waste at each k and batch size, from made-up costs."""
    rows, ks = [], range(len(FADING) + 1)
    for batch in 1, 8, 32, 96:
        verify, queue = [1 + ROW * batch * k for k in ks], [QUEUE * batch * k for k in ks]
        whole = Ledger(FADING, Costs(draft=DRAFT, verify=verify, state=STATE, queue=queue))
        for ledger in map(whole.at, ks):
            figures = {"speedup": ledger.speedup, "wasted": ledger.wasted, "best_k": whole.best_k}
            rows.append({"batch": batch, "k": ledger.k, "tokens": ledger.committed, **figures})
    return rows, (
        "From sj.ledger.Ledger. The inputs are our own "
        f"illustration, and no measurement: acceptance falls from {FADING[0]} to {FADING[-1]}; a "
        f"draft costs {DRAFT} passes of the target, and state {STATE}; each draft of each row adds "
        f"{ROW} to verifying and {QUEUE} to queueing. Rings mark the best k."
    )


def draw_optimum(rows: Rows) -> Figure:
    """Draws the speed-up, and the committed and wasted tokens, against k."""
    figure, (gain, waste) = plot_style.panels(2, 8.5)
    for batch, own, look in plot_style.series(rows, "batch"):
        best = int(own["best_k"][0])
        gain.plot(own["k"], own["speedup"], label=f"batch {batch:g}", **look)
        gain.plot(
            best, own["speedup"][best], "o", markersize=13, fillstyle="none", color=look["color"]
        )
    gain.axhline(1, color=plot_style.GREY, linewidth=1)
    waste.plot(own["k"], own["tokens"], "o-", color=plot_style.BLACK, label="committed tokens")
    waste.plot(own["k"], own["wasted"], "s--", color=plot_style.GREY, label="wasted positions")
    gain.set(xlabel="drafts a round, k", ylabel="speed-up", xticks=own["k"], ylim=(0, None))
    waste.set(xlabel="drafts a round, k", ylabel="expected in a round", xticks=own["k"])
    gain.legend(ncols=2, loc="lower left")
    waste.legend()
    return figure


EXHIBITS = [
    Exhibit("article-profiles", "One mean rate, two kinds of progress", profiles, draw_profiles),
    Exhibit("article-optimum", "The best k lies inside the range", optimum, draw_optimum),
]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
