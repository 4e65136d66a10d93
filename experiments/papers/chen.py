"""Reproduces Figure 1 and Table 1 of Chen et al. on speculative sampling (arXiv 2302.01318)."""

import collections
import functools
import itertools
import re
import sys
from typing import Any

import numpy as np
from common import exhibits, plot_style
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup
from matplotlib.figure import Figure

import specjax as sj

SOURCE = "Chen et al. (arXiv 2302.01318)"
PAPER = "Chinchilla 70B with a 4B draft on TPUs, on XSum and HumanEval"
K, LARGEST_K = 4, 7

# Each entry has the task, the temperature and top-p, and then the paper's results: the plain and
# the speculative score, the milliseconds per token, and the speed-up.
SETTINGS = {
    "summaries, top-p 0.8": ("summaries", 1.0, 0.8, (0.112, 0.114), 7.52, 1.92),
    "summaries, greedy": ("summaries", 0.0, 0.8, (0.157, 0.156), 7.00, 2.01),
    "code, top-p 0.95, temp. 0.8": ("code", 0.8, 0.95, (0.451, 0.470), 5.73, 2.46),
}
PLAIN_MS = 14.1


def rouge_2(answer: sj.benchmark.Answer) -> float | None:
    """Returns the F1 score of the answer's word pairs against the reference's, unstemmed."""
    if answer.question.reference is None:
        return None
    own, true = (
        collections.Counter(itertools.pairwise(re.findall(r"\w+", text.lower())))
        for text in (answer.text, answer.question.reference)
    )
    return 2 * (own & true).total() / max(1, own.total() + true.total())


@functools.cache
def timed(setup: Setup, setting: str) -> sj.benchmark.Benchmark:
    """Runs the benchmark of one of `SETTINGS`, once for both the figure and the table.

    Figure 1 has no greedy series, so the greedy setting runs only at the table's K.
    """
    (target, draft), mode, (task, temperature, top_p, *_) = (
        setup.pair("chat"),
        setup.mode,
        SETTINGS[setting],
    )
    ks = range(1, min(LARGEST_K, mode.max_k) + 1) if temperature else min(K, mode.max_k)
    options: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "scorer": rouge_2}
    options |= {"max_new_tokens": mode.tokens, "repeats": mode.repeats, "limit": mode.prompts}
    return sj.bench(
        target, setup.questions("chat", task), draft=draft, k=ks, progress=False, **options
    )


def token_times(found: sj.benchmark.Benchmark, row: sj.benchmark.Row) -> np.ndarray:
    """Returns each answer's milliseconds per token, without the prefill.

    The first round is timed together with the prefill, so it is counted as an average round.
    """
    own = [s for s in found.samples if found.settings[s.setting] == row.setting]
    return np.array(
        [
            1000 * (s.seconds - s.first_token_seconds) * rounds / (rounds - 1) / len(s.tokens)
            for s in own
            if (rounds := len(s.accepted)) > 1
        ]
    )


def _conditions(setup: Setup) -> str:
    return (
        f"{setup.names('chat')}, batch 1, on {setup.machine('chat')}; {setup.mode.prompts} "
        f"prompts of up to {setup.mode.tokens} new tokens for each task, with prefill left out. "
        f"Summaries: {setup.source('summaries')}. Code: {setup.source('code')}."
    )


def figure_1(setup: Setup) -> Measured:
    """Returns the time for 128 tokens, the efficiency and a round's time at each K."""
    rows = []
    for setting in (name for name, (_, temperature, *_) in SETTINGS.items() if temperature):
        found = timed(setup, setting)
        for row in found.select():
            ms = 128 * token_times(found, row)
            k = row.setting.depth
            rows.append(
                {"setting": setting, "k": k, "ms": np.mean(ms), "deviation": np.std(ms)}
                | {"efficiency": row.tokens_per_round.value / (k + 1)}
                | {"round_ms": 1000 * row.time_per_round.value}
            )
    return rows, (
        f"Left: mean and standard deviation, scaled to 128 tokens. {_conditions(setup)} After "
        f"Figure 1 of {SOURCE}, which is for {PAPER}; there the summaries are fastest at K = 3."
    )


def draw_figure_1(rows: Rows) -> Figure:
    """Draws the time for 128 tokens, the efficiency and a round's time against K."""
    figure, (total, share, loop) = plot_style.panels(3, 10, 3.5)
    for setting, own, look in plot_style.series(rows, "setting"):
        total.errorbar(own["k"], own["ms"], own["deviation"], label=setting, **look)
        share.plot(own["k"], own["efficiency"], **look)
        loop.plot(own["k"], own["round_ms"], **look)
    labels = ("time for 128 tokens, ms", "tokens per round / (K + 1)", "time of a round, ms")
    for axes, label in zip((total, share, loop), labels, strict=True):
        axes.set(xlabel="drafts a round, K", ylabel=label, ylim=(0, None), xticks=own["k"])
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def table_1(setup: Setup) -> Measured:
    """Returns the score and speed of plain and speculative decoding, beside the paper's."""
    rows, k = [], min(K, setup.mode.max_k)
    for setting, (*_, scores, ms, speedup) in SETTINGS.items():
        plain, own = (timed(setup, setting).select(k=each)[0] for each in (0, k))
        published = [("plain", scores[0], PLAIN_MS, 1), ("speculative", scores[1], ms, speedup)]
        for row, (method, *theirs) in zip((plain, own), published, strict=True):
            base, taken = (token_times(timed(setup, setting), each).mean() for each in (plain, row))
            rows.append(
                {"method": method, "setting": setting, "score": row.score and row.score.value}
                | {"ms": taken, "speedup": base / taken}
                | dict(
                    zip(
                        ("published_score", "published_ms", "published_speedup"),
                        theirs,
                        strict=True,
                    )
                )
            )
    return rows, (
        f"K = {k}. The score is ROUGE-2 for summaries. Generated code is never run, so it has "
        f"none; the paper's is the share of problems solved. {_conditions(setup)} The paper's "
        f"columns are Table 1 of {SOURCE}, for {PAPER}."
    )


def draw_table_1(rows: Rows) -> Figure:
    """Draws the scores and speeds as a table."""
    ours = {"score": ("score", ".3f"), "ms": ("ms/token", ".1f"), "speedup": ("speed-up", ".2f")}
    theirs = {
        f"published_{name}": (f"paper's\n{head}", spec) for name, (head, spec) in ours.items()
    }
    theirs["published_ms"] = (theirs["published_ms"][0], "#.3g")
    return plot_style.table(
        rows, {"method": ("sampling", ""), "setting": ("task", "")} | ours | theirs
    )


EXHIBITS = [
    Exhibit("chen-figure-1", "Time and efficiency against K", figure_1, draw_figure_1),
    Exhibit("chen-table-1", "Quality and speed", table_1, draw_table_1),
]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
