"""Compares the tree rules of SpecInfer (arXiv 2305.09781) and Sequoia (arXiv 2402.12374)."""

import sys
from typing import Any

from common import exhibits, plot_style, tokens_per_round
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup
from matplotlib.figure import Figure

import specjax as sj
from specjax import trees

TEMPERATURE, CHILDREN = 0.6, 8

# Sequoia's Appendix E: how often the first, second, ... child is the accepted one.
PUBLISHED = (0.7732, 0.1039, 0.0402, 0.0206, 0.0128, 0.0081, 0.0064, 0.0043)


def by_size(setup: Setup) -> Measured:
    """Returns the tokens per round at each tree size. A size counts the root, as in Sequoia."""
    (target, draft), mode, rows = setup.pair("gpt2"), setup.mode, []
    prompts = setup.prompts("gpt2", "openings", mode.samples)
    options: dict[str, Any] = {"draft": draft, "temperature": TEMPERATURE, "progress": False}
    options |= {"max_new_tokens": mode.tokens}
    ranks = trees.measure(sj.generate(target, prompts, tree=[CHILDREN], seed=1, **options))
    chain = sj.ledger.estimate(target, prompts, **options)
    for size in mode.tree_sizes:
        tree = trees.plan(ranks, size - 1)
        found = {
            name: tokens_per_round.measured(
                sj.generate(target, prompts, tree=tree, rule=rule, **options)
            )
            for name, rule in [
                ("Sequoia: without replacement", "sequoia"),
                ("SpecInfer: independent draws", "specinfer"),
            ]
        }
        theirs = trees.expected_tokens(trees.plan(PUBLISHED, size - 1), PUBLISHED)
        found["one chain (estimated)"] = tokens_per_round.estimated(chain, size - 1)
        found["the planner, on our rates"] = tokens_per_round.exactly(
            trees.expected_tokens(tree, ranks)
        )
        found["the planner, on Sequoia's rates"] = tokens_per_round.exactly(theirs)
        rows += [{"method": name, "size": size, **each} for name, each in found.items()]
    return rows, (
        f"{setup.names('gpt2')} continues {len(prompts)} openings for up to {mode.tokens} tokens "
        f"at temperature {TEMPERATURE}. Both rules run on the tree that Sequoia's planner makes "
        f"from our rates, whose first is {ranks[0]:.2f}; it ignores the ends of texts. Bars are "
        "95% intervals. The published rates, from 0.77 down, are for Llama 3 8B drafting for 70B "
        "(Sequoia, arXiv 2402.12374, Appendix E). SpecInfer is arXiv 2305.09781."
    )


def draw(rows: Rows) -> Figure:
    """Draws each method's tokens per round against the size of the tree."""
    figure, (axes,) = plot_style.panels()
    for name, own, look in plot_style.series(rows, "method"):
        is_planned = name.startswith("the planner")
        look |= {"linestyle": "--", "markerfacecolor": "white"} if is_planned else {}
        spans = plot_style.errors(own, "tokens")
        axes.errorbar(
            own["size"], own["tokens"], spans if spans.any() else None, label=name, **look
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(own["size"], [f"{size:g}" for size in own["size"]])
    axes.set(xlabel="tree size, with its root", ylabel="tokens per round", ylim=(1, None))
    axes.legend(loc="lower right")
    return figure


EXHIBITS = [Exhibit("trees", "Tokens per round against the size of the tree", by_size, draw)]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
