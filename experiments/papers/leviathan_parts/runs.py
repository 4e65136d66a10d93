"""This module makes Figures 1 and 5 of Leviathan et al.: the trace of a run, and its timeline."""

import json

from common import plot_style
from common.exhibits import Exhibit, Measured, Rows
from common.setup import Setup
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import specjax as sj
from leviathan_parts.theory import GAMMA, SOURCE

PROMPT = "Why is the sky blue?"
ROUNDS, TURNS = 10, 5
LINE = 104  # characters

TOKENS = {
    "earlier": {"color": plot_style.GREY},
    "accepted": {"color": plot_style.GREEN},
    "rejected": {"color": plot_style.VERMILION},
    "correction": {"color": plot_style.BLUE, "weight": "bold"},
    "bonus": {"color": plot_style.PURPLE, "weight": "bold", "style": "italic"},
}
STAGES = {
    "target encoder": {"facecolor": plot_style.SKY, "hatch": "//"},
    "draft encoder": {"facecolor": plot_style.PURPLE, "hatch": "\\\\"},
    "target decoder": {"facecolor": plot_style.BLUE},
    "draft decoder": {"facecolor": plot_style.ORANGE},
    "accepting": {"facecolor": plot_style.BLACK},
}


def figure_1(setup: Setup) -> Measured:
    """Returns the accepted, rejected, correction and bonus tokens of a run's first rounds."""
    target, draft = setup.pair("chat")
    options = {"k": 5, "temperature": 0.8, "top_p": 0.95, "max_new_tokens": 6 * ROUNDS}
    (result,) = sj.generate(target, PROMPT, draft=draft, **options)
    rows = []
    for number, each in enumerate(result.trace[:ROUNDS], 1):
        tokens = [(d.verdict, d) for d in each.drafts if d.verdict != "discarded"]
        tokens += [(each.terminal.kind, each.terminal)] if each.terminal else []
        rows += [{"round": number, "kind": kind, "json": json.dumps(t.text)} for kind, t in tokens]
    count = sum(row["kind"] != "rejected" for row in rows)
    return rows, (
        f"Each line is one pass of the target: {count} tokens in {rows[-1]['round']}. "
        f'{setup.names("chat")} answers "{PROMPT}", with {GAMMA} = 5, temperature 0.8 and '
        f"top-p 0.95. After Figure 1 of {SOURCE}, whose models have 97M and 6M parameters."
    )


def draw_figure_1(rows: Rows) -> Figure:
    """Draws the text so far after each round, with its new tokens coloured by their verdict.

    Every character has a cell of its own. A line that is too long loses its start.
    """
    last = int(rows[-1]["round"])
    figure, (axes,) = plot_style.panels(1, 9.2, 1.0 + 0.25 * last)

    def write(y: float, tokens: list[tuple[str, str]]) -> None:
        cells = [(kind, c) for kind, text in tokens for c in text]
        cells = (
            cells
            if len(cells) <= LINE
            else [("earlier", "\N{HORIZONTAL ELLIPSIS}"), *cells[1 - LINE :]]
        )
        for x, (kind, character) in enumerate(cells):
            axes.text(
                x, y, character, family="monospace", size=10, va="center_baseline", **TOKENS[kind]
            )
            if kind == "rejected" and character != " ":
                axes.plot([x, x + 1], [y, y], linewidth=1, **TOKENS[kind])
            if kind == "accepted":
                axes.plot([x, x + 1], [y + 0.32] * 2, linewidth=1, **TOKENS[kind])

    before = ""
    for number in range(1, last + 1):
        own = [(r["kind"], repr(json.loads(r["json"]))[1:-1]) for r in rows if r["round"] == number]
        write(number, [("earlier", before), *own])
        before += "".join(text for kind, text in own if kind != "rejected")
    write(last + 1.4, [pair for kind in TOKENS for pair in [(kind, kind), ("earlier", "   ")]])
    axes.set(xlim=(-0.5, LINE), ylim=(last + 2, 0.3), xticks=[], yticks=range(1, last + 1))
    axes.set_ylabel("round")
    axes.spines[:].set_visible(False)
    return figure


def figure_5(setup: Setup) -> Measured:
    """Returns each model call of one translation, with its time, at three values of gamma."""
    target, draft = setup.pair("t5")
    prompt, rows = setup.prompts("t5", "translation", 1), []
    setups = {k: (target, {"draft": draft, "k": k}) for k in (7, 3, 0)} | {"alone": (draft, {})}
    turns = [
        {
            name: sj.generate(model, prompt, max_new_tokens=40, profile=True, **options)[0]
            for name, (model, options) in setups.items()
        }
        for _ in range(TURNS)
    ]
    runs = {
        name: sorted((turn[name] for turn in turns), key=lambda r: r.stats.seconds)[TURNS // 2]
        for name in setups
    }
    encoders = [("target encoder", runs[0]), ("draft encoder", runs.pop("alone"))]
    for k, result in runs.items():
        stats, spent = result.stats, result.stats.profile
        calls = [(name, run.stats.profile.prefill) for name, run in encoders[: 2 if k else 1]]
        for each in result.trace:
            calls += [("draft decoder", spent.draft / stats.proposed) for _ in each.drafts]
            calls += [("target decoder", spent.verify / stats.rounds)]
            calls += [("accepting", spent.state / stats.rounds)]
        rows += [{"gamma": k, "call": call, "ms": 1000 * t} for call, t in calls if t]
    return rows, (
        f"{setup.names('t5')} translates one sentence greedily into {len(runs[0].tokens)} tokens, "
        f"on {setup.machine('t5')}. Each call has its mean time in the median of {TURNS} runs, "
        "with the host waiting for every stage. Each encoder is timed in its model's own run. "
        f"After Figure 5 of {SOURCE}, which is for T5-XXL on a TPU."
    )


def draw_figure_5(rows: Rows) -> Figure:
    """Draws the calls of each run along a time axis."""
    figure, (axes,) = plot_style.panels(1, 9, 2.9)
    labels = []
    for y, (gamma, own, _) in enumerate(plot_style.series(rows, "gamma")):
        labels.append(f"{GAMMA} = {gamma:g}" if gamma else "plain")
        for call, ms, end in zip(own["call"], own["ms"], own["ms"].cumsum(), strict=True):
            axes.barh(y, ms, 0.6, end - ms, edgecolor="white", linewidth=0.4, **STAGES[call])
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="wall time, ms", ylabel="drafts a round", ylim=(len(labels) - 0.5, -0.5))
    handles = [Patch(label=name, edgecolor="white", **look) for name, look in STAGES.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


EXHIBITS = [
    Exhibit("leviathan-figure-1", "A trace, round by round", figure_1, draw_figure_1),
    Exhibit("leviathan-figure-5", "Where the time goes", figure_5, draw_figure_5),
]
