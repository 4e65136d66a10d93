"""A benchmark as HTML that needs no network and runs no script."""

import base64
import collections
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from specjax.benchmark import tables
from specjax.support.console import visible

if TYPE_CHECKING:
    from specjax.benchmark.result import Benchmark

_SHOWN_QUESTIONS = 60
_NO_METADATA = {"Date": None, "Creator": None}


def as_html(benchmark: "Benchmark", *, whole: bool) -> str:
    """A page, or else a short fragment for a notebook."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = lambda text: "\n".join(map(visible, str(text).split("\n")))
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    groups = collections.defaultdict(list)
    for row in benchmark.rows:
        groups[row.category].append(row)
    overall = groups.pop(None)
    return environment.from_string(source).render(
        b=benchmark,
        whole=whole,
        overall=tables.cells(overall, whole=whole),
        categories={name: tables.cells(rows, whole=True) for name, rows in groups.items()},
        prefixes=(list(_prefixes(benchmark)), 2),
        figures=_pictures(benchmark),
        answers=_answers(benchmark) if whole else [],
    )


def _pictures(benchmark: "Benchmark") -> dict[str, str]:
    """Labels stay text in the SVG: a browser has fonts for scripts that matplotlib lacks."""
    import matplotlib as mpl  # it is slow to import

    found = {}
    with mpl.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        for title, figure in benchmark.figures().items():
            figure.savefig(out := io.BytesIO(), format="svg", metadata=_NO_METADATA)
            found[title] = base64.b64encode(out.getvalue()).decode()
    return found


def _prefixes(benchmark: "Benchmark") -> Iterator[list[str]]:
    yield ["method", "tokens before the round", "rounds", "acceptance by position"]
    for row in benchmark.rows:
        if row.category is None and row.setting.point == benchmark.settings[0].point:
            for name, counts in row.by_prefix.items() if row.setting.depth else ():
                rates = tables.rates(counts.acceptance)
                yield [visible(row.setting.label), name, f"{counts.rounds:,.0f}", rates]


def _answers(benchmark: "Benchmark") -> list[dict[str, Any]]:
    """At the first point and repeat. Methods that said the same share an entry."""
    said: dict[tuple[int, int], dict[int, str]] = collections.defaultdict(dict)
    for s in benchmark.samples:
        if not s.repeat and benchmark.settings[s.setting].point == benchmark.settings[0].point:
            said[s.question, s.turn].setdefault(s.setting, s.text)
    found, step = [], -(-len(benchmark.questions) // _SHOWN_QUESTIONS)
    for (index, turn), texts in sorted(said.items()):
        question, by_text = benchmark.questions[index], collections.defaultdict(list)
        for setting, text in sorted(texts.items()):
            by_text[text].append(benchmark.settings[setting].label)
        prompt = question.follow_ups[turn - 1] if turn else question.prompt
        prompt = prompt if isinstance(prompt, str) else json.dumps(prompt, default=str)
        if index % step == 0:
            found.append(
                {"category": question.category, "turn": turn, "prompt": prompt, "said": by_text}
            )
    return found
