"""From samples to figures with bootstrap intervals."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Float

from specjax.benchmark.questions import Question
from specjax.benchmark.records import Sample, Setting
from specjax.ledger import counts as counting
from specjax.ledger.counts import Counts

_RESAMPLES = 2000

_Table = Float[np.ndarray, "batches repeats"]


@dataclasses.dataclass(frozen=True)
class Interval:
    """A figure and its 95% interval, which is None if one batch ran, and only once."""

    value: float
    low: float | None
    high: float | None

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        bounds = "" if self.low is None else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{bounds}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One setting on one category, or with the category None on all. Times are in seconds.

    Attributes:
        speedup: The mean of each question's tokens a second, over the same for plain decoding.
        tokens_per_second: Of the whole batch, prefill included.
        time_per_token: After the first token, as is `time_per_round`. None if no text had more.
        counts: Its `acceptance` by position, and the `histogram` of accepted lengths.
        by_prefix: The same by the number of tokens before the round.
        identical: The share of the answers whose tokens are plain decoding's. None if sampled.
    """

    setting: Setting
    category: str | None
    questions: int
    speedup: Interval
    tokens_per_round: Interval
    tokens_per_second: Interval
    time_to_first_token: Interval
    time_per_token: Interval | None
    time_per_round: Interval | None
    counts: Counts
    by_prefix: dict[str, Counts] = dataclasses.field(repr=False)
    identical: float | None
    score: Interval | None
    compile_seconds: float

    @property
    def acceptance(self) -> tuple[float | None, ...]:
        return self.counts.acceptance


def summarise(
    settings: Sequence[Setting], questions: Sequence[Question], samples: Iterable[Sample]
) -> list[Row]:
    """All categories together come first. One category alone has no rows of its own."""
    groups = collections.defaultdict(list)
    for sample in samples:
        for category in None, questions[sample.question].category:
            groups[settings[sample.setting], category].append(sample)
    categories = list(dict.fromkeys(question.category for question in questions))
    plain = {setting.point: setting for setting in settings if setting.is_plain}
    return [
        _row(setting, category, groups[setting, category], groups[plain[setting.point], category])
        for category in [None, *categories * (len(categories) > 1)]
        for setting in settings
    ]


def fastest_by(rows: Iterable[Row], *fields: str) -> list[Row]:
    """The fastest of those whose settings agree in these fields, plain decoding aside."""
    groups = collections.defaultdict(list)
    for row in rows:
        if not row.setting.is_plain:
            groups[tuple(getattr(row.setting, field) for field in fields)].append(row)
    return [max(group, key=lambda row: row.speedup.value) for group in groups.values()]


def ratio(above: _Table, below: _Table) -> Interval | None:
    """The mean over the repeats of a ratio of sums. Batches and repeats are resampled apart."""
    if not below.any():
        return None
    rng = np.random.default_rng(0)
    batches, repeats = (
        np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), _RESAMPLES)])
        for n in above.shape
    )
    sums = batches @ below
    repeats = repeats * (sums > 0)
    totals = (repeats * (batches @ above) / np.where(sums > 0, sums, 1)).sum(axis=1)
    value, *others = totals[repeats.any(axis=1)] / repeats.sum(axis=1)[repeats.any(axis=1)]
    if np.count_nonzero(below) == 1:
        return Interval(float(value), None, None)
    return Interval(float(value), *np.quantile(others, [0.025, 0.975]).tolist())


def _row(setting: Setting, category: str | None, own: list[Sample], plain: list[Sample]) -> Row:
    def mean(above: Callable[[Sample], float], below: Callable[[Sample], float]) -> Interval | None:
        return ratio(*(_table((s, f(s)) for s in own) for f in (above, below)))

    def sure(found: Interval | None) -> Interval:
        assert found is not None
        return found

    def decoding(s: Sample) -> float:
        return (s.seconds - s.first_token_seconds) * (len(s.accepted) > 1)

    rounds = [each for sample in own for each in sample.rounds]
    expected = {sample.place: sample.tokens for sample in plain}
    identical = float(np.mean([sample.tokens == expected[sample.place] for sample in own]))
    return Row(
        setting=setting,
        category=category,
        questions=len({sample.question for sample in own}),
        speedup=sure(ratio(_rates(own), _rates(plain))),
        tokens_per_round=sure(mean(lambda s: len(s.tokens), lambda s: len(s.accepted))),
        tokens_per_second=sure(mean(lambda s: len(s.tokens), lambda s: s.share)),
        time_to_first_token=sure(mean(lambda s: s.first_token_seconds, lambda s: 1)),
        time_per_token=mean(decoding, lambda s: len(s.tokens) - 1),
        time_per_round=mean(decoding, lambda s: len(s.accepted) - 1),
        counts=Counts.of(rounds, setting.depth),
        by_prefix=counting.by_prefix(rounds, setting.depth),
        identical=None if setting.temperature else identical,
        score=mean(lambda s: s.score or 0, lambda s: s.score is not None),
        compile_seconds=sum(sample.compile_seconds for sample in own),
    )


def _rates(samples: Iterable[Sample]) -> _Table:
    """The sums of each question's tokens a second, over all its turns."""
    questions = collections.defaultdict(list)
    for sample in samples:
        questions[sample.batch, sample.repeat, sample.question].append(sample)
    return _table(
        (turns[0], sum(len(s.tokens) for s in turns) / sum(s.share for s in turns))
        for turns in questions.values()
    )


def _table(values: Iterable[tuple[Sample, float]]) -> _Table:
    cells = np.array([(sample.batch, sample.repeat, value) for sample, value in values], float)
    places = tuple(np.unique(cells[:, axis], return_inverse=True)[1] for axis in (0, 1))
    table = np.zeros([place.max() + 1 for place in places])
    np.add.at(table, places, cells[:, 2])
    return table
