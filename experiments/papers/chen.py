"""Chen et al., Accelerating Large Language Model Decoding with Speculative Sampling."""

import collections
import functools
import itertools
import re
import sys
from typing import Any

import drawing
import exhibits
import numpy as np
from exhibits import Exhibit, Measured, Rows
from lab import Lab
from matplotlib.figure import Figure

import specjax as sj

SOURCE = "Chen et al. (arXiv 2302.01318)"
PAPER = "Chinchilla 70B with a 4B draft on TPUs, on XSum and HumanEval"
K, LARGEST_K = 4, 7

# Task, temperature and top-p; the paper's plain and speculative scores, ms a token and speed-up.
SETTINGS = {
    "summaries, top-p 0.8": ("summaries", 1.0, 0.8, (0.112, 0.114), 7.52, 1.92),
    "summaries, greedy": ("summaries", 0.0, 0.8, (0.157, 0.156), 7.00, 2.01),
    "code, top-p 0.95, temp. 0.8": ("code", 0.8, 0.95, (0.451, 0.470), 5.73, 2.46),
}
PLAIN_MS = 14.1


def rouge_2(answer: sj.benchmark.Answer) -> float | None:
    """The F1 of word pairs, without stemming."""
    if answer.question.reference is None:
        return None
    own, true = (
        collections.Counter(itertools.pairwise(re.findall(r"\w+", text.lower())))
        for text in (answer.text, answer.question.reference)
    )
    return 2 * (own & true).total() / max(1, own.total() + true.total())


@functools.cache
def timed(lab: Lab, setting: str) -> sj.benchmark.Benchmark:
    """Figure 1 has no greedy series, so that setting needs only the table's K."""
    (target, draft), mode, (task, temperature, top_p, *_) = (
        lab.pair("chat"),
        lab.mode,
        SETTINGS[setting],
    )
    ks = range(1, min(LARGEST_K, mode.max_k) + 1) if temperature else min(K, mode.max_k)
    options: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "scorer": rouge_2}
    options |= {"max_new_tokens": mode.tokens, "repeats": mode.repeats, "limit": mode.prompts}
    return sj.bench(
        target, lab.questions("chat", task), draft=draft, k=ks, progress=False, **options
    )


def token_times(found: sj.benchmark.Benchmark, row: sj.benchmark.Row) -> np.ndarray:
    """Each text's ms a token. Its first round, timed with the prefill, counts as an average one."""
    own = [s for s in found.samples if found.settings[s.setting] == row.setting]
    return np.array(
        [
            1000 * (s.seconds - s.first_token_seconds) * rounds / (rounds - 1) / len(s.tokens)
            for s in own
            if (rounds := len(s.accepted)) > 1
        ]
    )


def _conditions(lab: Lab) -> str:
    return (
        f"{lab.names('chat')}, batch 1, on {lab.machine('chat')}; {lab.mode.prompts} prompts of up "
        f"to {lab.mode.tokens} new tokens for each task, with prefill left out. Summaries: "
        f"{lab.source('summaries')}. Code: {lab.source('code')}."
    )


def figure_1(lab: Lab) -> Measured:
    rows = []
    for setting in (name for name, (_, temperature, *_) in SETTINGS.items() if temperature):
        found = timed(lab, setting)
        for row in found.select():
            ms = 128 * token_times(found, row)
            k = row.setting.depth
            rows.append(
                {"setting": setting, "k": k, "ms": np.mean(ms), "deviation": np.std(ms)}
                | {"efficiency": row.tokens_per_round.value / (k + 1)}
                | {"round_ms": 1000 * row.time_per_round.value}
            )
    return rows, (
        f"Left: mean and standard deviation, scaled to 128 tokens. {_conditions(lab)} After Figure "
        f"1 of {SOURCE}, which is for {PAPER}; there the summaries are fastest at K = 3."
    )


def draw_figure_1(rows: Rows) -> Figure:
    figure, (total, share, loop) = drawing.panels(3, 10, 3.5)
    for setting, own, look in drawing.series(rows, "setting"):
        total.errorbar(own["k"], own["ms"], own["deviation"], label=setting, **look)
        share.plot(own["k"], own["efficiency"], **look)
        loop.plot(own["k"], own["round_ms"], **look)
    labels = ("time for 128 tokens, ms", "tokens per round / (K + 1)", "time of a round, ms")
    for axes, label in zip((total, share, loop), labels, strict=True):
        axes.set(xlabel="drafts a round, K", ylabel=label, ylim=(0, None), xticks=own["k"])
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def table_1(lab: Lab) -> Measured:
    rows, k = [], min(K, lab.mode.max_k)
    for setting, (*_, scores, ms, speedup) in SETTINGS.items():
        plain, own = (timed(lab, setting).select(k=each)[0] for each in (0, k))
        published = [("plain", scores[0], PLAIN_MS, 1), ("speculative", scores[1], ms, speedup)]
        for row, (method, *theirs) in zip((plain, own), published, strict=True):
            base, taken = (token_times(timed(lab, setting), each).mean() for each in (plain, row))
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
        f"none; the paper's is the share of problems solved. {_conditions(lab)} The paper's "
        f"columns are Table 1 of {SOURCE}, for {PAPER}."
    )


def draw_table_1(rows: Rows) -> Figure:
    ours = {"score": ("score", ".3f"), "ms": ("ms/token", ".1f"), "speedup": ("speed-up", ".2f")}
    theirs = {
        f"published_{name}": (f"paper's\n{head}", spec) for name, (head, spec) in ours.items()
    }
    theirs["published_ms"] = (theirs["published_ms"][0], "#.3g")
    return drawing.table(
        rows, {"method": ("sampling", ""), "setting": ("task", "")} | ours | theirs
    )


EXHIBITS = [
    Exhibit("chen-figure-1", "Time and efficiency against K", figure_1, draw_figure_1),
    Exhibit("chen-table-1", "Quality and speed", table_1, draw_table_1),
]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
