"""Which checks run, on which models."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specjax import arguments
from specjax import round as stages
from specjax.checker.bench import Bench, Step
from specjax.checker.cases import enumerable, toy_requests
from specjax.checker.exact import check_exact
from specjax.checker.greedy import check_greedy
from specjax.checker.invariants import check_state
from specjax.checker.report import Finding, Report
from specjax.checker.statistical import check_statistical
from specjax.checker.subject import AnyDraft, Subject, built
from specjax.checker.toy import toy_pair
from specjax.decoder import checked_target
from specjax.layouts import LAYOUTS, layout_named
from specjax.processing import LogitsProcessor
from specjax.prompts import Prompt
from specjax.requests import Options, Request, make_requests
from specjax.rules import AcceptanceRule
from specjax_models import Model
from specjax_models.backends import Backend

MAX_K = 32
MAX_VOCAB_SIZE = 1024
MAX_SAMPLES = 10**8
TOY_SAMPLES, REAL_SAMPLES = 200_000, 512
PROMPTS = (
    "Write a Python function that checks whether a number is prime.",
    "Count from one to ten in words, and then do it again.",
)


def check(
    draft: AnyDraft = None,
    *,
    rule: str | AcceptanceRule | type[AcceptanceRule] = "token",
    processors: Sequence[LogitsProcessor] = (),
    draft_processors: Sequence[LogitsProcessor] | None = None,
    step: Step | None = None,
    k: int = 4,
    layout: str | None = None,
    temperature: float | Sequence[float] = (0.75, 0.0),
    vocab_size: int = 4,
    samples: int | None = None,
    seed: int = 0,
    target: Model | None = None,
    prompts: Prompt | Iterable[Prompt] | None = None,
    max_new_tokens: int = 32,
    quiet: bool = False,
) -> Report:
    """Runs a drafter, a rule and processors through the real round, and prints what it finds.

    Whatever is not given is the built-in one. The exact, statistical and state checks run on a toy
    model. With a `target`, the state and greedy checks also run on that.

    Args:
        draft: A `Drafter`, a draft model, or a class or function that makes a drafter from nothing
            or from a `model`. On the toy, a toy draft takes the place of any model in it.
        rule: As in `generate`, as are `processors` and `draft_processors`.
        step: A round of your own, in place of `sj.step`.
        k: The most drafts in a round. Fewer are checked too.
        layout: One layout, where not both are wanted.
        temperature: One or several. The first gets the most attention.
        vocab_size: The toy's. Its last token is the EOS.
        samples: For the statistical check: by default 200,000 on the toy. If the toy cannot serve
            the drafter, that check moves to `target`, by default with 512.
        seed: It gives the toy's tables and prompts, and the samples.
        target: A real model, to run on `prompts` for up to `max_new_tokens`.
        quiet: Whether to leave the printing to the caller.
    """
    subject = Subject(
        draft=draft,
        rule=built(rule) if isinstance(rule, type) else rule,
        processors=processors,
        draft_processors=draft_processors,
        k=arguments.integer("k", k, minimum=1, maximum=MAX_K),
        step=stages.step if step is None else step,
    )
    if not callable(subject.step):
        raise TypeError(f"step must be a function of a decoder and a state, not {step!r:.60}")
    if samples is not None:
        samples = arguments.integer("samples", samples, minimum=1, maximum=MAX_SAMPLES)
    plan = _Plan(
        subject,
        _temperatures(temperature),
        arguments.integer("vocab_size", vocab_size, minimum=2, maximum=MAX_VOCAB_SIZE),
        samples,
        arguments.integer("seed", seed, maximum=arguments.MAX_SEED),
        target,
        _real_requests(target, prompts, subject.k, max_new_tokens),
    )
    layouts = list(LAYOUTS) if layout is None else [layout_named(layout).name]
    findings = tuple(finding for name in layouts for finding in plan.run(name))
    report = Report(str(subject), findings)
    if not quiet:
        print(report)
    return report


@dataclasses.dataclass(frozen=True)
class _Plan:
    subject: Subject
    temperatures: Sequence[float]
    vocab_size: int
    samples: int | None
    seed: int
    target: Model | None
    real_requests: Sequence[Request]

    def run(self, layout: str) -> list[Finding]:
        findings, served = self._on_toy(layout)
        if self.target is not None:
            findings += self._on_target(self.target, layout, statistical=not served)
        return findings

    def _on_toy(self, layout: str) -> tuple[list[Finding], bool]:
        """The findings, and whether the toy could stand in for a target."""
        rng, subject, size = np.random.default_rng(self.seed), self.subject, self.vocab_size
        requests = toy_requests(rng, size, subject.k, self.temperatures)
        # A processor could rule out all that a row with zeros has left.
        zeros = not subject.processors and not subject.draft_processors
        pair = toy_pair(rng, size, requests[0].tokens, requests[0].max_new_tokens, zeros=zeros)
        batch = min(2048, 2**18 // size)
        bench = Bench(subject.around_toy(pair, layout), _jit(subject.step), requests, batch)

        def unserved(cause: str) -> tuple[list[Finding], bool]:
            summary = f"the toy cannot stand in for the target: {cause:.200}"
            return [bench.finding("exact", None, summary)], False

        try:
            bench.decoder.drafter.check(pair[0].card)
            statistical = check_statistical(bench, self.samples or TOY_SAMPLES, rng)
        except (ValueError, TypeError, IndexError) as error:
            if self.target is not None:
                return unserved(str(error).partition("\n")[0])
            error.add_note(
                f"This was on the checker's toy model, which has {size} tokens. For code that "
                "needs other tokens, give vocab_size or a real target."
            )
            raise
        if self.target and not statistical.figures["accepted"] and not statistical.counterexample:
            return unserved("no draft was accepted")

        exact = bench.finding("exact", None, f"{size} tokens are too many to enumerate")
        if few := enumerable(requests, size):
            on_cpu = [toy.replace(backend=Backend("cpu", "xla")) for toy in pair]
            exact = check_exact(Bench(subject.around_toy(on_cpu, layout), bench.step, few, batch))
        return [exact, statistical, check_state(bench, rng)], True

    def _on_target(self, target: Model, layout: str, *, statistical: bool) -> Iterator[Finding]:
        rng, requests = np.random.default_rng(self.seed), self.real_requests
        decoder = self.subject.around(target, layout)
        greedy = Bench(decoder, _jit(self.subject.step), requests, len(requests))
        hot = [dataclasses.replace(r, temperature=self.temperatures[0]) for r in requests]
        if statistical:
            budget = min(hot[0].max_new_tokens, self.subject.k + 1)
            short = [dataclasses.replace(hot[0], max_new_tokens=budget)]
            bench = dataclasses.replace(greedy, requests=short, batch=8)
            yield check_statistical(bench, self.samples or REAL_SAMPLES, rng)
        yield check_state(dataclasses.replace(greedy, requests=hot), rng)
        yield check_greedy(greedy, rng)


def _temperatures(given: Any) -> list[float]:
    values = arguments.plain(given)
    if not (values := values if arguments.is_list(values) else [values]):
        raise ValueError("temperature needs at least one value")
    return [arguments.real("temperature", t, maximum=arguments.MAX_TEMPERATURE) for t in values]


def _real_requests(
    target: Model | None, prompts: Prompt | Iterable[Prompt] | None, k: int, budget: int
) -> list[Request]:
    budget = arguments.integer("max_new_tokens", budget, minimum=1)
    if target is None:
        if prompts is not None:
            raise ValueError("prompts need a target: the toy model makes its own")
        return []
    card = checked_target(target).card
    options = Options(k=k, max_new_tokens=budget, temperature=0.0, seed=0, chat=True)
    if not (requests := make_requests(card, PROMPTS if prompts is None else prompts, options)):
        raise ValueError("the check of a target needs at least one prompt")
    return requests


@functools.lru_cache(maxsize=16)
def _jit(step: Step) -> Callable[..., Any]:
    return step if step is stages.step else jax.jit(step)
