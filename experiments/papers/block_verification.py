"""Compares block with token verification, after Sun et al. (arXiv 2403.10444)."""

import itertools
import sys
from typing import Any

import numpy as np
from common import exhibits, plot_style, tokens_per_round
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup
from matplotlib.figure import Figure

import specjax as sj

PUBLISHED_GAIN = (5, 8)  # per cent of wall time


def survival(ratios: list[float]) -> dict[str, list[float]]:
    """Returns each rule's chance that a round has at least 1, 2, ... tokens.

    `ratios` are p/q for each of the round's drafts.
    """
    return {
        "token": [*itertools.accumulate(ratios, lambda w, r: w * min(1, r), initial=1)],
        "block": [*itertools.accumulate(ratios, lambda w, r: min(1, w * r), initial=1)],
    }


def by_length(setup: Setup) -> Measured:
    """Returns both rules' expected tokens per round for each number of drafts.

    Both are computed on the very same drafts, which leaves far less noise in their difference than
    two separate runs would.
    """
    (target, draft), mode, k = setup.pair("gpt2"), setup.mode, setup.mode.max_k
    prompts = setup.prompts("gpt2", "openings", 2 * mode.samples)
    options: dict[str, Any] = {"k": k, "temperature": 1.0, "max_new_tokens": mode.tokens}
    runs = {
        rule: sj.generate(target, prompts, draft=draft, rule=rule, progress=False, **options)
        for rule in ("token", "block")
    }
    results = enumerate(result for results in runs.values() for result in results)
    whole = [
        (text, r.drafts) for text, result in results for r in result.trace if len(r.drafts) == k
    ]
    texts = np.unique([text for text, _ in whole], return_inverse=True)[1]
    chances = [survival([d.p / d.q for d in drafts]) for _, drafts in whole]
    tokens = {rule: np.cumsum([each[rule] for each in chances], axis=1) for rule in runs}
    rows = []
    for gamma in range(1, k + 1):
        for rule in runs:
            expected = tokens_per_round.exactly(tokens[rule][:, gamma].mean())
            rows.append({"series": f"{rule} verification", "gamma": gamma, **expected})
        token, block = (np.bincount(texts, tokens[rule][:, gamma]) for rule in runs)
        gain = tokens_per_round.ratio(np.column_stack([100 * (block - token), token]))
        rows.append({"series": "gain", "gamma": gamma, **gain})
    for rule, results in runs.items():
        rows.append(
            {"series": f"{rule}, a real run", "gamma": k, **tokens_per_round.measured(results)}
        )
    return rows, (
        f"{setup.names('gpt2')} continues {len(prompts)} openings under each rule, at temperature "
        f"1. Lines are both rules' expectations, given the same {len(whole):,} blocks of drafts. "
        f"The real runs also count the short rounds at the end of their {mode.tokens} tokens. Bars "
        "are 95% intervals. The band is the gain in wall time that Sun et al. (arXiv 2403.10444) "
        "report, on much larger models."
    )


def draw(rows: Rows) -> Figure:
    """Draws both rules' tokens per round, and block verification's gain, against the drafts."""
    figure, (left, right) = plot_style.panels(2, 8.5)
    colours = {"token": plot_style.BLUE, "block": plot_style.VERMILION}
    for name, own, look in plot_style.series(rows, "series"):
        spans, rule = plot_style.errors(own, "tokens"), name[:5]
        if name == "gain":
            right.errorbar(own["gamma"], own["tokens"], spans, label="ours, in tokens", **look)
        elif name.endswith("run"):
            look |= {"color": colours[rule], "linestyle": "", "markerfacecolor": "white"}
            aside = 0.25 if rule == "token" else 0.5
            left.errorbar(own["gamma"] + aside, own["tokens"], spans, label=name, **look)
        else:
            left.plot(own["gamma"], own["tokens"], label=name, **look)
    right.axhspan(
        *PUBLISHED_GAIN, color=plot_style.GREY, alpha=0.2, label="published, in wall time"
    )
    for axes, label in (left, "tokens per round"), (right, "gain of block verification, %"):
        axes.set(xlabel="drafts a round", ylabel=label, xticks=sorted({r["gamma"] for r in rows}))
        axes.legend(loc="lower right")
    return figure


EXHIBITS = [Exhibit("block-verification", "Block against token verification", by_length, draw)]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
