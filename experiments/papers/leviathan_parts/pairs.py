"""This module makes Tables 2 to 4 of Leviathan et al., with T5, GPT-2 and n-gram drafts."""

import functools
from collections.abc import Iterator
from typing import Any

from common import plot_style
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup, short
from matplotlib.figure import Figure

import specjax as sj
from leviathan_parts.theory import ALPHA, GAMMA, SOURCE
from specjax import ledger

TASKS = [("t5", "translation"), ("t5", "summaries"), ("gpt2", "openings")]
GAMMAS = (1, 3, 5, 7)

# The paper's alpha at temperatures 0 and 1, by task and draft. For the two T5 tasks, drafts 0 and 1
# are T5-small and T5-base.
ALPHAS = {
    "translation": {
        "unigram": (0.08, 0.07),
        "bigram": (0.2, 0.19),
        0: (0.75, 0.62),
        1: (0.8, 0.68),
    },
    "summaries": {
        "unigram": (0.13, 0.08),
        "bigram": (0.23, 0.16),
        0: (0.65, 0.53),
        1: (0.73, 0.55),
    },
    "openings": {"unigram": (0.03, 0.03), "bigram": (0.05, 0.05), 0: (0.88, 0.89)},
}
# The paper's gamma, c, predicted speed-up and measured speed-up, by task, draft and temperature.
SPEEDS = {
    ("translation", 0, 0): (7, 0.02, 3.2, 3.4),
    ("translation", 1, 0): (7, 0.04, 3.3, 2.8),
    ("translation", 0, 1): (7, 0.02, 2.3, 2.6),
    ("translation", 1, 1): (5, 0.04, 2.4, 2.4),
    ("summaries", 0, 0): (5, 0.02, 2.4, 3.1),
    ("summaries", 1, 0): (5, 0.04, 2.6, 3.0),
    ("summaries", 0, 1): (5, 0.02, 1.9, 2.3),
    ("summaries", 1, 1): (3, 0.04, 1.8, 2.2),
}
_PUBLISHED = ("published_gamma", "published_c", "published_predicted", "published_measured")
_LABELS = {"target": ("target", ""), "task": ("task", ""), "draft": ("draft", "")}
_LABELS |= {"temperature": ("temp.", "g")}


@functools.cache
def acceptance(setup: Setup) -> list[tuple[dict[str, Any], Any]]:
    """Returns a row with alpha for each task, draft and temperature, and the row's drafter."""
    return [each for family, task in TASKS for each in _alphas(setup, family, task)]


def _split(setup: Setup, family: str, task: str) -> tuple[list[Any], list[Any]]:
    """Returns the prompts to measure on, and those whose answers the n-grams are fitted to."""
    prompts = [question.prompt for question in setup.questions(family, task)]
    return prompts[::2][: setup.mode.samples], prompts[1::2][: 2 * setup.mode.samples]


def _alphas(setup: Setup, family: str, task: str) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the rows of `acceptance` for one task."""
    (target, models), (prompts, others) = setup.models(family), _split(setup, family, task)
    shared: dict[str, Any] = {"max_new_tokens": setup.mode.tokens, "progress": False}
    corpus = sj.generate(target, others, n=2, temperature=1.0, seed=1, **shared)
    tables = {"unigram": sj.drafters.Unigram, "bigram": sj.drafters.Bigram}
    drafts = [(name, name, kind.fit(corpus, target)) for name, kind in tables.items()]
    for key, name, draft in [*drafts, *((i, *each) for i, each in enumerate(models.items()))]:
        for temperature in 0, 1:
            found = ledger.estimate(target, prompts, draft=draft, temperature=temperature, **shared)
            row = {"family": family, "target": short(target.card.name), "task": task, "draft": name}
            row |= {"temperature": temperature, "tokens": sum(map(len, found.tokens))}
            row |= {"counted": sum(len(r.tokens) for r in corpus) if key in tables else None}
            published = ALPHAS[task].get(key, (None, None))[temperature]
            speeds = zip(_PUBLISHED, SPEEDS.get((task, key, temperature), [None] * 4), strict=True)
            yield row | {"alpha": found.alpha, "published_alpha": published, **dict(speeds)}, draft


@functools.cache
def speeds(setup: Setup) -> Rows:
    """Returns the rows of `acceptance` with the cost ratio c and the speed-ups added.

    Each is timed at the gamma, of those that the paper tries, that its formula predicts to be best.
    """
    rows, mode = [], setup.mode
    for family, task in TASKS:
        target, prompts = setup.pair(family)[0], _split(setup, family, task)[0][: mode.prompts]
        for temperature in 0, 1:
            own, methods = [], {}
            shared: dict[str, Any] = {"temperature": temperature, "progress": False}
            for row, draft in acceptance(setup):
                if (row["task"], row["temperature"]) == (task, temperature):
                    costs = ledger.measure_costs(
                        target, prompts, draft=draft, k=1, repeats=mode.repeats, **shared
                    )
                    c = costs.at(1)["draft"] / costs.round_time(0)
                    gains = {
                        g: ledger.speedup(row["alpha"], g, c) for g in GAMMAS if g <= mode.max_k
                    }
                    gamma = max(gains, key=gains.__getitem__)
                    own.append(row | {"c": c, "gamma": gamma, "predicted": gains[gamma]})
                    methods[row["draft"]] = {"draft": draft, "k": gamma}
            shared |= {"max_new_tokens": mode.tokens, "repeats": mode.repeats}
            timed = sj.bench(target, prompts, methods=methods, **shared)
            for row in own:
                gain = timed.select(method=row["draft"])[0].speedup
                rows.append(row | {"measured": gain.value, "low": gain.low, "high": gain.high})
    return rows


def _caption(setup: Setup, number: int) -> str:
    return (
        f"Translation into German: {setup.source('translation')}. Summaries: "
        f"{setup.source('summaries')}. Draft models are in int8. The paper's columns are Table "
        f"{number} of {SOURCE}, on other models and hardware: a fine-tuned T5-XXL (11B) with the "
        "T5 of our draft's size on a TPU v4, and a 97M model with a 6M draft on lm1b."
    )


def _timing(setup: Setup) -> str:
    return (
        f"Batch 1 on {setup.machine('t5')}, on {setup.mode.prompts} prompts of up to "
        f"{setup.mode.tokens} new tokens, prefill included."
    )


def table_2(setup: Setup) -> Measured:
    """Returns the measured speed-ups."""
    how = f"Low and high bound the 95% interval. {_timing(setup)}"
    return speeds(setup), f"{how} {_caption(setup, 2)}"


def draw_table_2(rows: Rows) -> Figure:
    """Draws the measured speed-ups beside the paper's."""
    columns = {"gamma": (GAMMA, "g"), "alpha": (ALPHA, ".2f"), "measured": ("speed-up", ".2f")}
    columns |= {"low": ("low", ".2f"), "high": ("high", ".2f")}
    columns |= {"published_gamma": (f"paper's\n{GAMMA}", "g")}
    columns |= {"published_alpha": (f"paper's\n{ALPHA}", ".2f")}
    return plot_style.table(
        rows, _LABELS | columns | {"published_measured": ("paper's\nspeed-up", ".1f")}
    )


def table_3(setup: Setup) -> Measured:
    """Returns the acceptance rates."""
    how = (
        "From sj.ledger.estimate, along the target's own text. The n-grams are counted from its "
        "answers to other prompts."
    )
    return [row for row, _ in acceptance(setup)], f"{how} {_caption(setup, 3)}"


def draw_table_3(rows: Rows) -> Figure:
    """Draws the acceptance rates beside the paper's."""
    columns = {"counted": ("tokens\ncounted", ",.0f"), "tokens": ("tokens\nscored", ",.0f")}
    columns |= {"alpha": (ALPHA, ".2f"), "published_alpha": (f"paper's\n{ALPHA}", ".2f")}
    return plot_style.table(rows, _LABELS | columns)


def table_4(setup: Setup) -> Measured:
    """Returns the predicted and the measured speed-ups."""
    how = (
        "The prediction is the paper's formula, which counts no prefill and takes verifying to "
        f"cost one plain step. c is a draft's time over a plain step's. {_timing(setup)}"
    )
    return speeds(setup), f"{how} {_caption(setup, 4)}"


def draw_table_4(rows: Rows) -> Figure:
    """Draws the predicted and the measured speed-ups beside the paper's."""
    columns = {"gamma": (GAMMA, "g"), "alpha": (ALPHA, ".2f"), "c": ("c", ".2f")}
    columns |= {name: (name, ".2f") for name in ("predicted", "measured")}
    for name, spec in ("c", ".2f"), ("predicted", ".1f"), ("measured", ".1f"):
        columns[f"published_{name}"] = (f"paper's\n{name}", spec)
    return plot_style.table(rows, _LABELS | columns)


EXHIBITS = [
    Exhibit("leviathan-table-3", "Acceptance rates", table_3, draw_table_3),
    Exhibit("leviathan-table-2", "Measured speed-ups", table_2, draw_table_2),
    Exhibit("leviathan-table-4", "Predicted beside measured speed-ups", table_4, draw_table_4),
]
