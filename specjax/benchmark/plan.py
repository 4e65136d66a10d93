"""What a benchmark is to run, checked before any of it does."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from specjax.benchmark import question_prompts
from specjax.benchmark.questions import Question
from specjax.benchmark.records import PLAIN, Setting
from specjax.decoder.decoder import Decoder
from specjax.inputs.chat import ChatOptions
from specjax.inputs.prompts import Prompt, TooLong
from specjax.inputs.requests import make_requests
from specjax.sampling.settings import Request
from specjax.support.descriptions import describe
from specjax.support.validation import MAX_K, integer, is_list, plain, real
from specjax_models import Card, Model

MAX_SETTINGS, MAX_BATCH = 10_000, 4096

_KEYWORDS = ("draft", "k", "tree", "rule", "layout", "draft_processors")

Point = tuple[int, float, int | None]


@dataclasses.dataclass(frozen=True)
class Workload:
    """The questions that fit the target, and their first turns at each context of the sweep."""

    card: Card
    options: Mapping[str, Any]
    chat: ChatOptions
    questions: list[Question]
    first_turns: dict[int | None, list[Request]]
    skipped: list[str]

    @classmethod
    def of(
        cls,
        card: Card,
        questions: Sequence[Question],
        contexts: Sequence[int | None],
        options: Mapping[str, Any],
        chat: ChatOptions,
    ) -> "Workload":
        """`options` are keywords of `generate` that all prompts share."""
        workload = cls(card, options, chat, [], {None: []}, [])
        for number, question in enumerate(questions, 1):
            try:
                request = workload.request(
                    question.prompt, f"prompt {number} ({question.category})"
                )
            except TooLong as error:
                workload.skipped.append(str(error))
            else:
                workload.questions.append(question)
                workload.first_turns[None].append(request)
        if not workload.questions:
            raise ValueError(workload.skipped[0] if workload.skipped else "there are no prompts")
        if workload.skipped:
            warnings.warn(
                f"leaving out {len(workload.skipped)} of {len(questions)} prompts, such as "
                f"{workload.skipped[0]}",
                stacklevel=3,
            )
        workload.first_turns.update({n: workload._resized(n) for n in contexts if n is not None})
        return workload

    def request(self, prompt: Prompt, label: str) -> Request:
        options = {**self.options, "k": MAX_K}  # each decoder cuts it to size
        return make_requests(self.card, [prompt], options, chat=self.chat, labels=[label])[0]

    def later_turn(self, index: int, answers: Sequence[str]) -> Request | None:
        """None if the question has no more, or the conversation has outgrown the context."""
        if len(answers) > len((question := self.questions[index]).follow_ups):
            return None
        try:
            prompt = question_prompts.later_turn(self.card, question, answers, chat=self.chat)
            return self.request(prompt, f"prompt {index + 1}, turn {len(answers) + 1}")
        except TooLong:
            warnings.warn("leaving out later turns that the context cannot hold", stacklevel=1)
            return None

    def batches(self, size: int) -> list[range]:
        indices = range(len(self.questions))
        return [indices[first : first + size] for first in indices[::size]]

    def _resized(self, length: int) -> list[Request]:
        own, budget = self.first_turns[None], self.options["max_new_tokens"]
        if length + budget > self.card.context_length:
            raise ValueError(
                f"a context of {length} and {budget} new tokens do not fit the target's "
                f"{self.card.context_length}"
            )
        texts = question_prompts.resized(self.card, [r.tokens for r in own], length, chat=self.chat)
        return [dataclasses.replace(own[0], tokens=t, max_new_tokens=budget) for t in texts]


def points_of(batch_size: Any, temperature: Any, context: Any) -> list[Point]:
    axes = (
        _axis("batch_size", batch_size, lambda n, x: integer(n, x, minimum=1, maximum=MAX_BATCH)),
        _axis("temperature", temperature, lambda name, x: real(name, x, maximum=1e30)),
        _axis("context", context, lambda n, x: None if x is None else integer(n, x, minimum=1)),
    )
    _require_few(len(axes[0]) * len(axes[1]) * len(axes[2]))
    return list(itertools.product(*axes))


def variants_of(methods: Mapping[str, Any] | None, k: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The keywords of each method at each k, after those of plain decoding."""
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError("bench needs a `draft`, or `methods` that map names to keywords")
    yield PLAIN, {"k": 0}
    for name, method in methods.items():
        if not isinstance(name, str) or not name.strip() or name == PLAIN:
            raise ValueError(f"a method needs a name other than {PLAIN!r}, not {name!r:.60}")
        keywords = dict(method) if isinstance(method, Mapping) else {"draft": method}
        if unknown := keywords.keys() - set(_KEYWORDS):
            raise ValueError(
                f"the method {name!r} takes {', '.join(_KEYWORDS)}, not {min(unknown)}"
            )
        if keywords.get("draft") is None:
            raise ValueError(f"the method {name!r} has no draft; plain decoding always runs")
        for each in _axis("k", keywords.get("k", k), lambda _, value: value):
            yield name, keywords | {"k": each}


def settings_of(
    target: Model,
    variants: Sequence[tuple[str, Mapping[str, Any]]],
    points: Sequence[Point],
    **shared: Any,
) -> dict[Setting, Decoder]:
    """Point by point, each with plain decoding first."""
    _require_few(len(variants) * len(points))
    decoders = [_decoder(target, name, {**keywords, **shared}) for name, keywords in variants]
    found = {}
    for batch_size, temperature, context in points:
        for (name, keywords), decoder in zip(variants, decoders, strict=True):
            k = keywords["k"]
            setting = Setting(
                method=name,
                k=k if isinstance(k, int | str | None) else describe(k),
                batch_size=batch_size,
                temperature=temperature,
                context=context,
                exact=decoder.rule.exact,
                depth=decoder.extent.depth,
            )
            found[setting] = decoder
    return found


def _decoder(target: Model, name: str, keywords: Mapping[str, Any]) -> Decoder:
    try:
        return Decoder(target, **keywords)
    except (ValueError, TypeError) as error:
        error.add_note(f"That is in the method {name!r}")
        raise


def _axis(name: str, values: Any, check: Callable[[str, Any], Any]) -> list[Any]:
    values = plain(values)
    if is_list(values):
        _require_few(len(values))
    if not (found := [check(name, plain(x)) for x in (values if is_list(values) else [values])]):
        raise ValueError(f"{name} needs at least one value")
    return list({describe(value): value for value in found}.values())


def _require_few(count: int) -> None:
    if count > MAX_SETTINGS:
        raise ValueError(f"the sweep has {count:,} settings, and the most is {MAX_SETTINGS:,}")
