"""This module scores the quality of each answer, which an inexact rule trades for speed."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from specjax.benchmark.questions import Question
from specjax.benchmark.records import Sample, Setting
from specjax.support.validation import plain


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer:
    """An `Answer` is what a benchmark's scorer is given: one method's reply to one turn.

    Attributes:
        question: The question, with its prompt, category and reference.
        turn: 0 for the question's prompt, 1 for its first follow-up, and so on.
        text: The reply's text.
        tokens: The reply's token ids.
        logprob: The mean log-probability of those tokens, under the target's raw logits.
        plain_text: Plain decoding's reply to the same prompt.
    """

    question: Question
    turn: int
    text: str
    tokens: list[int]
    logprob: float
    plain_text: str


#: A scorer returns an answer's quality, where higher is better. None leaves the answer out, as when
#: its question has no reference.
Scorer = Callable[[Answer], float | None]


def log_likelihood(answer: Answer) -> float:
    """Returns the answer's mean log-probability. It is the default if a rule is inexact."""
    return answer.logprob


def scored(
    samples: Sequence[Sample],
    settings: Sequence[Setting],
    questions: Sequence[Question],
    scorer: Scorer,
) -> list[Sample]:
    """Returns the samples, each with the score that `scorer` gives its answer.

    Raises:
        ValueError: If the scorer returns neither a finite number nor None.
    """
    texts = {
        (settings[s.setting].point, s.place): s.text
        for s in samples
        if settings[s.setting].is_plain
    }

    def score(s: Sample) -> float | None:
        own = {name: getattr(s, name) for name in ("turn", "text", "tokens", "logprob")}
        plain_text = texts[settings[s.setting].point, s.place]
        value = plain(scorer(Answer(question=questions[s.question], plain_text=plain_text, **own)))
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise ValueError(f"the scorer must give a finite number or None, not {value!r:.60}")
        return None if value is None else float(value)

    return [dataclasses.replace(s, score=score(s)) for s in samples]
