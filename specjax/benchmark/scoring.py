"""The quality of each answer, which an inexact rule trades for speed."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from specjax.benchmark.questions import Question
from specjax.benchmark.records import Sample, Setting
from specjax.support.validation import plain


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer:
    """What a scorer is shown.

    Attributes:
        turn: 0 for the question's prompt, and then 1 for its first follow-up.
        logprob: The mean over its tokens, under the target's raw logits.
        plain_text: Plain decoding's answer.
    """

    question: Question
    turn: int
    text: str
    tokens: list[int]
    logprob: float
    plain_text: str


#: Higher is better. None leaves an answer out, as when its question has no reference.
Scorer = Callable[[Answer], float | None]


def log_likelihood(answer: Answer) -> float:
    """The scorer where a rule is inexact and none is given."""
    return answer.logprob


def scored(
    samples: Sequence[Sample],
    settings: Sequence[Setting],
    questions: Sequence[Question],
    scorer: Scorer,
) -> list[Sample]:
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
