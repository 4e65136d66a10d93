"""Which checks run, on which models."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from specjax.checker import cases
from specjax.checker.crashes import cause_of, place_of
from specjax.checker.exact import check_exact
from specjax.checker.greedy import check_greedy
from specjax.checker.harness import Harness, Step
from specjax.checker.invariants import check_state
from specjax.checker.proposal import check_proposal, reports_q
from specjax.checker.report import TOLERANCE, Check, Finding, Status
from specjax.checker.statistical import check_statistical
from specjax.checker.subject import DeterministicDrafter, Subject
from specjax.checker.toy import toy_card, toy_pair
from specjax.decoder.decoder import Decoder
from specjax.decoder.layouts import LAYOUTS
from specjax.inputs.chat import ChatOptions
from specjax.inputs.requests import make_requests
from specjax.round import step
from specjax.sampling.settings import Request
from specjax.support.descriptions import models_in
from specjax.support.jit_memory import make_room
from specjax_models import Model
from specjax_models.devices.backends import Backend

MAX_K = 32
NARROW, WIDE, HUGE = 4, 256, 8192  # the toys' vocabularies
TOY_SAMPLES, REAL_SAMPLES, KEYS = 200_000, 512, 2048

_VARIED = " with settings and a long text"
_UNSERVED = (ValueError, TypeError, IndexError, AttributeError)


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Checks that follow the main ones. If they raise, a finding of `check` says so."""

    name: str
    check: Check
    run: Callable[[str], Iterable[Finding]]
    on_crash: Status = "crashed"

    def findings(self, layout: str) -> Iterator[Finding]:
        try:
            for finding in self.run(layout):
                yield dataclasses.replace(finding, model=self.name)
        except Exception as error:
            yield Finding(
                check=self.check,
                model=self.name,
                layout=layout,
                status=self.on_crash,
                summary=cause_of(error),
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    subject: Subject
    temperatures: Sequence[float]
    vocab_size: int | None
    samples: int | None
    seed: int
    target: Model | None
    real_requests: Sequence[Request]
    strict: bool

    @functools.cached_property
    def depth(self) -> int:
        """The most drafts on a path. A bad argument is raised here, and is not the toy's fault."""
        layout = next(iter(LAYOUTS))
        if self.target is not None:
            return self.subject.around(self.target, layout).extent.depth
        pair = toy_pair(np.random.default_rng(0), self.vocab_size or NARROW, [0], 0, zeros=False)
        return self.subject.around_toy(pair, layout).extent.depth

    def run(self, layouts: Sequence[str]) -> list[Finding]:
        findings = []
        if not 1 <= self.depth <= MAX_K:
            raise ValueError(f"the checker takes a k from 1 to {MAX_K}, not {self.depth}")
        for layout in layouts:
            make_room()
            own, served = self._on_toy(layout)
            is_first = layout == layouts[0]
            for trial in self._toy_trials() if served and is_first else ():
                if not _any_failed(own):
                    own += trial.findings(layout)
            if (target := self.target) is not None:
                on = target.backend.placement  # no toy can stand in for a mesh
                with on.entered():
                    sampled = not served or on.mesh is not None
                    own += self._on_target(target, layout, statistical=sampled, proposal=is_first)
                    if is_first and not _any_failed(own):
                        run = functools.partial(self._on_varied_target, target)
                        own += _Trial(target.card.name + _VARIED, "state", run).findings(layout)
            findings += own
        return list(map(self._judged, findings))

    def _on_toy(self, layout: str) -> tuple[list[Finding], bool]:
        """The findings, and whether the toy could stand in for a target."""
        rng = np.random.default_rng(self.seed)
        size = self.vocab_size or NARROW
        name = toy_card(size).name

        def unserved(cause: str) -> tuple[list[Finding], bool]:
            summary = f"the toy cannot stand in for the target: {cause}"
            return [
                Finding(check="exact", model=name, layout=layout, status="skipped", summary=summary)
            ], False

        try:
            requests = self._toy_requests(size, rng)
            harness, enumerated = self._benches(self.subject, size, requests, layout, rng)
            statistical = check_statistical(harness, self._samples(), rng)
        except _UNSERVED as error:
            if self.target is not None:
                return unserved(cause_of(error))
            error.add_note(
                f"It was raised{place_of(error)} on the checker's {name}. "
                "If the code needs other tokens, give vocab_size or a real target."
            )
            raise
        if self.target and not statistical.figures["accepted"] and not statistical.counterexample:
            return unserved("no draft was accepted")
        if not statistical.figures["proposed"]:
            return [statistical], True
        return [_enumerate(harness, enumerated), statistical, check_state(harness, rng)], True

    def _toy_trials(self) -> Iterator[_Trial]:
        """Yields trials for faults that need settings, a long text, more tokens or no logits."""
        subject, size = self.subject, self.vocab_size or NARROW
        yield _Trial(toy_card(size).name + _VARIED, "exact", self._on_varied_toy)
        if self.vocab_size is None:
            # Code that is made for the vocabulary of the given target need not serve another.
            on_crash: Status = "crashed" if self.target is None else "skipped"
            run = functools.partial(self._on_other_toy, subject, WIDE)
            yield _Trial(toy_card(WIDE).name, "statistical", run, on_crash)
            if self.target is None:
                yield _Trial(toy_card(HUGE).name, "proposal", self._on_huge_toy)
        if subject.draft is None and not isinstance(subject.rule, str):
            rote = dataclasses.replace(
                subject, draft=DeterministicDrafter(), tree=None, k=self.depth
            )
            run = functools.partial(self._on_other_toy, rote, size)
            yield _Trial(f"{toy_card(size).name} with point-mass drafts", "statistical", run)

    def _on_varied_toy(self, layout: str) -> Iterator[Finding]:
        """Checks settings and a long text, by sampling only where the exact check does not pass."""
        rng, size = np.random.default_rng(self.seed), self.vocab_size or NARROW
        main = self._toy_requests(size, rng)[0]
        context = math.inf if self.target is None else self.target.card.context_length
        long = self._lengthened(main, int(min(cases.LONG, context - cases.SHORT_BUDGET)), rng)
        requests = cases.varied_toy_requests(main, long, size, self.temperatures)
        harness, enumerated = self._benches(self.subject, size, requests, layout, rng)
        yield (exact := _enumerate(harness, enumerated))
        if exact.status != "passed":
            yield _excused(check_statistical(harness, self._samples(100), rng, evenly=True))

    def _on_other_toy(self, subject: Subject, size: int, layout: str) -> Iterator[Finding]:
        rng = np.random.default_rng(self.seed)
        harness, enumerated = self._benches(
            subject, size, self._toy_requests(size, rng), layout, rng
        )
        yield _excused(check_statistical(harness, self._samples(10), rng))
        if enumerated:
            yield check_exact(enumerated)

    def _on_huge_toy(self, layout: str) -> Iterator[Finding]:
        rng = np.random.default_rng(self.seed)
        main = self._toy_requests(HUGE, rng)[0]
        requests = [
            dataclasses.replace(main, temperature=temperature, max_new_tokens=self.depth)
            for temperature in cases.sampled(self.temperatures)
        ]
        harness, _ = self._benches(self.subject, HUGE, requests, layout, rng)
        if reports_q(harness):
            yield check_proposal(harness, self._keys, rng, later=False)

    def _on_target(
        self, target: Model, layout: str, *, statistical: bool, proposal: bool
    ) -> Iterator[Finding]:
        rng, decoder = np.random.default_rng(self.seed), self.subject.around(target, layout)
        requests = [dataclasses.replace(r, k=self.depth) for r in self.real_requests]
        if statistical:
            budget = min(requests[0].max_new_tokens, self.depth + 1)
            short = dataclasses.replace(
                requests[0], max_new_tokens=budget, temperature=self.temperatures[0]
            )
            harness = Harness(decoder, _jit(self.subject.step), [short], 8)
            yield check_statistical(harness, self.samples or REAL_SAMPLES, rng)
        yield from self._on_requests(decoder, requests, rng, proposal=proposal)

    def _on_varied_target(self, target: Model, layout: str) -> Iterator[Finding]:
        """Checks the first prompt twice: made long, and with truncation and a penalty."""
        rng, decoder = np.random.default_rng(self.seed), self.subject.around(target, layout)
        budget = min(self.real_requests[0].max_new_tokens, 2 * (self.depth + 1))
        first = dataclasses.replace(self.real_requests[0], k=self.depth, max_new_tokens=budget)
        context = min(model.card.context_length for model in [target, *models_in(decoder.drafter)])
        long = self._lengthened(first, min(cases.LONG, context - budget), rng)
        requests = [long, cases.with_usual_settings(first)]
        yield from self._on_requests(decoder, requests, rng, proposal=True)

    def _on_requests(
        self, decoder: Decoder, requests: list[Request], rng: np.random.Generator, *, proposal: bool
    ) -> Iterator[Finding]:
        """Runs the checks of a real target. The requests take the temperatures above 0 in turn."""
        greedy = Harness(decoder, _jit(self.subject.step), requests, len(requests))
        pairs = zip(requests, itertools.cycle(cases.sampled(self.temperatures)))
        hot = dataclasses.replace(
            greedy, requests=[dataclasses.replace(r, temperature=heat) for r, heat in pairs]
        )
        if proposal and reports_q(hot):
            yield check_proposal(hot, self._keys, rng)
        yield check_state(hot, rng)
        yield check_greedy(greedy, rng)

    def _toy_requests(self, size: int, rng: np.random.Generator) -> list[Request]:
        options = {"k": self.depth, "max_new_tokens": 1, **self.subject.sampling}
        (like,) = make_requests(toy_card(size), [0], options, chat=ChatOptions())
        return cases.toy_requests(rng, size, like, self.temperatures)

    def _benches(
        self,
        subject: Subject,
        size: int,
        requests: Sequence[Request],
        layout: str,
        rng: np.random.Generator,
    ) -> tuple[Harness, Harness | None]:
        """One to sample, and one to enumerate if the vocabulary allows it."""
        longest = max(len(r.tokens) + r.max_new_tokens for r in requests)
        prompt = requests[0].tokens
        pair = toy_pair(rng, size, prompt, longest - len(prompt), zeros=not self._may_rule_out)
        # In a batch of another size than a power of two, a matrix product may round some rows
        # otherwise, and the enumeration would see one state give two different q.
        batch = min(2048, 2**18 >> (max(size, longest) - 1).bit_length())
        harness = Harness(subject.around_toy(pair, layout), _jit(subject.step), requests, batch)
        on_cpu = subject.around_toy(
            [t.replace(backend=Backend("cpu", "xla")) for t in pair], layout
        )
        few = cases.enumerable(requests, size, _deepest(harness, size))
        return harness, dataclasses.replace(harness, decoder=on_cpu, requests=few) if few else None

    def _lengthened(self, request: Request, length: int, rng: np.random.Generator) -> Request:
        return cases.lengthened(request, length, rng, shuffled=not self._may_rule_out)

    @property
    def _may_rule_out(self) -> bool:
        """Whether processors or settings could rule out all the tokens that a hard case leaves."""
        subject = self.subject
        return bool(subject.processors or subject.draft_processors or subject.sampling)

    def _samples(self, divisor: int = 1) -> int:
        return math.ceil((self.samples or TOY_SAMPLES) / divisor)

    @property
    def _keys(self) -> int:
        return max(KEYS, self._samples(100))

    def _judged(self, finding: Finding) -> Finding:
        """Returns the finding, as a failure if it falls short of what `strict` asks."""
        inexact = finding.check == "exact" and finding.figures.get("tolerance") != TOLERANCE
        unexamined = finding.check == "state" and finding.status == "skipped"
        if self.strict and finding.status != "crashed" and (inexact or unexamined):
            return dataclasses.replace(finding, status="failed")
        return finding


def _any_failed(findings: Iterable[Finding]) -> bool:
    return any(finding.status == "failed" for finding in findings)


def _excused(statistical: Finding) -> Finding:
    """Returns the finding as skipped if its only fault is that this trial got no drafts."""
    if statistical.figures["proposed"] or statistical.counterexample:
        return statistical
    return dataclasses.replace(
        statistical, status="skipped", summary="nothing was drafted", figures={}
    )


def _deepest(harness: Harness, vocab_size: int) -> int:
    """How many levels of a sampled tree have few enough outcomes to be enumerated."""
    decoder, depth = harness.decoder, harness.decoder.extent.depth
    if not decoder.extent.branches or not reports_q(harness):
        return depth
    widths = (decoder.drafter.extent(levels).width for levels in range(1, depth + 1))
    return sum(vocab_size**width <= cases.MAX_DRAFTS for width in widths)


def _enumerate(harness: Harness, enumerated: Harness | None) -> Finding:
    if enumerated is None:
        return harness.finding(
            "exact", None, "the vocabulary or the tree is too large to enumerate"
        )
    return check_exact(enumerated)


@functools.lru_cache(maxsize=16)
def _jit(own: Step) -> Step:
    return own if own is step else jax.jit(own)
