"""This module decides which checks run, on which models and in which order.

Under each layout, the main toy model comes first and the real target, if any, last. The first
layout also gets further trials, such as other vocabularies and a long text, until one fails.
"""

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
from specjax.checker.recurrent_toy import RecurrentToy
from specjax.checker.report import TOLERANCE, CheckName, Finding, FindingStatus
from specjax.checker.statistical import check_statistical
from specjax.checker.subject import DeterministicDrafter, Resting, Subject
from specjax.checker.toy import Toy, toy_card, toy_pair
from specjax.controllers import Controller
from specjax.decoder.decoder import Decoder
from specjax.inputs.chat import ChatOptions
from specjax.inputs.requests import make_requests
from specjax.round import step
from specjax.sampling.settings import Request
from specjax.support.descriptions import models_in
from specjax.support.jit_memory import make_room
from specjax_models import Backend, Model
from specjax_models.contract.cache import can_rewind

MAX_K, MAX_BATCH = 32, 2048
SMALL_VOCAB, MEDIUM_VOCAB, LARGE_VOCAB = 4, 256, 8192  # the vocabulary sizes of the toy models
TOY_SAMPLES, REAL_SAMPLES, KEYS = 200_000, 512, 2048

_VARIED = " with settings and a long text"
# What code raises if it was written for another vocabulary or model than the toy.
_TOY_MISMATCH_ERRORS = (ValueError, TypeError, IndexError, AttributeError)


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A `_Trial` is a group of checks after the main ones, in which an exception is reported.

    Attributes:
        name: The heading of its findings in the report.
        check: The check under which an exception is reported.
        run: Takes a layout's name, and yields the findings.
        on_crash: The status of the finding that reports an exception.
    """

    name: str
    check: CheckName
    run: Callable[[str], Iterable[Finding]]
    on_crash: FindingStatus = "crashed"

    def findings(self, layout: str) -> Iterator[Finding]:
        """Yields the trial's findings, followed by one for the exception if it raises any."""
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
class CheckPlan:
    """A `CheckPlan` holds the validated arguments of `check`, and runs the checks they ask for."""

    subject: Subject
    temperatures: Sequence[float]
    vocab_size: int | None
    samples: int | None
    seed: int
    target: Model | None
    target_requests: Sequence[Request]
    strict: bool

    @functools.cached_property
    def depth(self) -> int:
        """Returns the most drafts on one path.

        This builds the first decoder. A bad argument therefore raises here, where the error is not
        blamed on the toy model.
        """
        if self.target is not None:
            return self.subject.decoder_for(self.target, "replay_frontier").extent.depth
        pair = toy_pair(np.random.default_rng(0), self._main_vocab, [0], 0, zeros=False)
        return self.subject.toy_decoder(pair, "replay_frontier").extent.depth

    def run(self, layouts: Sequence[str]) -> list[Finding]:
        """Runs every check under each of the layouts, and returns the findings in order."""
        findings = []
        if not 1 <= self.depth <= MAX_K:
            raise ValueError(f"the checker takes a k from 1 to {MAX_K}, not {self.depth}")
        for layout in layouts:
            make_room()
            own, toy_fits = self._on_main_toy(layout)
            is_first = layout == layouts[0]
            for trial in self._further_toy_trials() if toy_fits and is_first else ():
                if not _any_failed(own):
                    own += trial.findings(layout)
            if (target := self.target) is not None:
                with target.backend.placement.entered():
                    # The toy runs on one device, so it says nothing about sampling on a mesh.
                    sampled = not toy_fits or target.backend.placement.mesh is not None
                    own += self._on_target(target, layout, statistical=sampled, proposal=is_first)
                    if is_first and not _any_failed(own):
                        run = functools.partial(self._on_varied_target, target)
                        own += _Trial(target.card.name + _VARIED, "state", run).findings(layout)
            findings += own
        return list(map(self._with_strictness, findings))

    def _on_main_toy(self, layout: str) -> tuple[list[Finding], bool]:
        """Returns the main toy's findings, and whether the code under test can run on a toy.

        It runs the exact, statistical and state checks. If there is a real target, and the code
        raises on the toy or has no draft accepted there, the toy is skipped.
        """
        rng, size = np.random.default_rng(self.seed), self._main_vocab
        name = toy_card(size).name

        def skipped_toy(cause: str) -> tuple[list[Finding], bool]:
            summary = f"the toy cannot stand in for the target: {cause}"
            return [
                Finding(check="exact", model=name, layout=layout, status="skipped", summary=summary)
            ], False

        try:
            requests = self._toy_requests(size, rng)
            harness, to_enumerate = self._toy_harnesses(self.subject, size, requests, layout, rng)
            statistical = check_statistical(harness, self._samples(), rng)
        except _TOY_MISMATCH_ERRORS as error:
            if self.target is not None:
                return skipped_toy(cause_of(error))
            error.add_note(
                f"It was raised{place_of(error)} on the checker's {name}. "
                "If the code needs other tokens, give vocab_size or a real target."
            )
            raise
        if self.target is not None and not (
            statistical.figures["accepted"] or statistical.counterexample
        ):
            return skipped_toy("no draft was accepted")
        if not statistical.figures["proposed"]:
            return [statistical], True
        return [check_exact(to_enumerate), statistical, check_state(harness, rng)], True

    def _further_toy_trials(self) -> Iterator[_Trial]:
        """Yields the trials with settings, more tokens, point masses or a recurrent state."""
        subject, size = self.subject, self._main_vocab
        yield _Trial(toy_card(size).name + _VARIED, "exact", self._on_varied_toy)
        if self.vocab_size is None:
            # Code that is written for the target's vocabulary need not run on any other.
            on_crash: FindingStatus = "crashed" if self.target is None else "skipped"
            run = functools.partial(self._on_other_toy, subject, MEDIUM_VOCAB)
            yield _Trial(toy_card(MEDIUM_VOCAB).name, "statistical", run, on_crash)
            if self.target is None:
                yield _Trial(toy_card(LARGE_VOCAB).name, "proposal", self._on_large_toy)
        if subject.draft is None and not isinstance(subject.rule, str):
            point_masses = dataclasses.replace(
                subject, draft=DeterministicDrafter(), tree=None, k=self.depth
            )
            run = functools.partial(self._on_other_toy, point_masses, size)
            yield _Trial(f"{toy_card(size).name} with point-mass drafts", "statistical", run)
        if self.target is None or not _rewinds(self.target):
            # Code that is written for keys and values need not run on a recurrent state.
            name = f"{toy_card(size).name} with a recurrent state"
            yield _Trial(name, "exact", self._on_recurrent_toy, "skipped")

    def _on_recurrent_toy(self, layout: str) -> Iterator[Finding]:
        """Yields the exact finding with the recurrent toy as the target and as the draft model.

        Some rounds have no drafts, unless the user's controller decides that. The statistical and
        state checks follow only if the exact one does not pass.
        """
        rng, size, subject = np.random.default_rng(self.seed), self._main_vocab, self.subject
        if not isinstance(subject.k, str | Controller):
            subject = dataclasses.replace(subject, k=Resting(subject.k))
        requests = cases.recurrent_toy_requests(self._toy_requests(size, rng))
        harness, few = self._toy_harnesses(subject, size, requests, layout, rng, RecurrentToy)
        yield (exact := check_exact(few))
        if exact.status != "passed":
            yield _skipped_if_undrafted(check_statistical(harness, self._samples(10), rng))
            yield check_state(harness, rng)

    def _on_varied_toy(self, layout: str) -> Iterator[Finding]:
        """Yields the exact finding for truncation, penalties and a long prompt on the toy.

        The statistical check follows only if the exact one does not pass.
        """
        rng, size = np.random.default_rng(self.seed), self._main_vocab
        main = self._toy_requests(size, rng)[0]
        context = math.inf if self.target is None else self.target.card.context_length
        length = int(min(cases.LONG_PROMPT, context - cases.SHORT_BUDGET))
        long = cases.lengthened(main, length, rng, shuffled=not self._may_ban_tokens)
        requests = cases.varied_toy_requests(main, long, size, self.temperatures)
        harness, to_enumerate = self._toy_harnesses(self.subject, size, requests, layout, rng)
        yield (exact := check_exact(to_enumerate))
        if exact.status != "passed":
            yield _skipped_if_undrafted(
                check_statistical(harness, self._samples(100), rng, evenly=True)
            )

    def _on_other_toy(self, subject: Subject, size: int, layout: str) -> Iterator[Finding]:
        """Yields the statistical finding on a toy of `size` tokens, and the exact if it can run."""
        rng = np.random.default_rng(self.seed)
        harness, to_enumerate = self._toy_harnesses(
            subject, size, self._toy_requests(size, rng), layout, rng
        )
        yield _skipped_if_undrafted(check_statistical(harness, self._samples(10), rng))
        if to_enumerate.requests:
            yield check_exact(to_enumerate)

    def _on_large_toy(self, layout: str) -> Iterator[Finding]:
        """Yields the proposal finding on the largest toy, if the drafts have logits."""
        rng = np.random.default_rng(self.seed)
        main = self._toy_requests(LARGE_VOCAB, rng)[0]
        requests = [
            dataclasses.replace(main, temperature=temperature, max_new_tokens=self.depth)
            for temperature in cases.sampling_temperatures(self.temperatures)
        ]
        harness, _ = self._toy_harnesses(self.subject, LARGE_VOCAB, requests, layout, rng)
        if reports_q(harness):
            yield check_proposal(harness, self._keys, rng, later=False)

    def _on_target(
        self, target: Model, layout: str, *, statistical: bool, proposal: bool
    ) -> Iterator[Finding]:
        """Yields the findings on the real target; the flags say which optional checks run."""
        rng, decoder = np.random.default_rng(self.seed), self.subject.decoder_for(target, layout)
        requests = [dataclasses.replace(r, k=self.depth) for r in self.target_requests]
        if statistical:
            budget = min(requests[0].max_new_tokens, self.depth + 1)
            short = dataclasses.replace(
                requests[0], max_new_tokens=budget, temperature=self.temperatures[0]
            )
            harness = Harness(decoder, _jitted(self.subject.step), [short], 8)
            yield check_statistical(harness, self.samples or REAL_SAMPLES, rng)
        yield from self._on_requests(decoder, requests, rng, proposal=proposal)

    def _on_varied_target(self, target: Model, layout: str) -> Iterator[Finding]:
        """Yields the target's findings for the first prompt made long, and with usual settings."""
        rng, decoder = np.random.default_rng(self.seed), self.subject.decoder_for(target, layout)
        budget = min(self.target_requests[0].max_new_tokens, 2 * (self.depth + 1))
        first = dataclasses.replace(self.target_requests[0], k=self.depth, max_new_tokens=budget)
        context = min(model.card.context_length for model in [target, *models_in(decoder.drafter)])
        length = min(cases.LONG_PROMPT, context - budget)
        long = cases.lengthened(first, length, rng, shuffled=not self._may_ban_tokens)
        requests = [long, cases.with_usual_settings(first)]
        yield from self._on_requests(decoder, requests, rng, proposal=True)

    def _on_requests(
        self, decoder: Decoder, requests: list[Request], rng: np.random.Generator, *, proposal: bool
    ) -> Iterator[Finding]:
        """Yields the proposal, state and greedy findings for requests to a real target.

        For the first two, the requests take the temperatures above 0 in turn.
        """
        greedy = Harness(decoder, _jitted(self.subject.step), requests, len(requests))
        pairs = zip(requests, itertools.cycle(cases.sampling_temperatures(self.temperatures)))
        sampled = dataclasses.replace(
            greedy, requests=[dataclasses.replace(r, temperature=value) for r, value in pairs]
        )
        if proposal and reports_q(sampled):
            yield check_proposal(sampled, self._keys, rng)
        yield check_state(sampled, rng)
        yield check_greedy(greedy, rng)

    def _toy_requests(self, size: int, rng: np.random.Generator) -> list[Request]:
        """Returns the requests for a toy of `size` tokens, with the user's sampling settings."""
        options = {"k": self.depth, "max_new_tokens": 1, **self.subject.sampling}
        (template,) = make_requests(toy_card(size), [0], options, chat=ChatOptions())
        return cases.toy_requests(rng, size, template, self.temperatures)

    def _toy_harnesses(
        self,
        subject: Subject,
        size: int,
        requests: Sequence[Request],
        layout: str,
        rng: np.random.Generator,
        kind: type[Toy] = Toy,
    ) -> tuple[Harness, Harness]:
        """Builds a toy of `size` tokens, and returns one harness to sample and one to enumerate.

        The second has no requests if the vocabulary or the tree is too large to enumerate.
        """
        longest = max(len(r.tokens) + r.max_new_tokens for r in requests)
        prompt = requests[0].tokens
        zeros = not self._may_ban_tokens
        pair = toy_pair(rng, size, prompt, longest - len(prompt), zeros=zeros, kind=kind)
        # The batch size must be a power of two. Otherwise a matrix product may round some rows
        # differently from the rest, and the enumeration would see one state give two different q.
        batch = min(MAX_BATCH, 2**18 >> (max(size, longest) - 1).bit_length())
        harness = Harness(subject.toy_decoder(pair, layout), _jitted(subject.step), requests, batch)
        on_cpu = subject.toy_decoder(
            [t.replace(backend=Backend("cpu", "xla")) for t in pair], layout
        )
        few = cases.cut_for_enumeration(requests, size, _enumerable_depth(harness, size))
        return harness, dataclasses.replace(harness, decoder=on_cpu, requests=few)

    @property
    def _main_vocab(self) -> int:
        """Returns the size of the main toy's vocabulary."""
        return self.vocab_size or SMALL_VOCAB

    @property
    def _may_ban_tokens(self) -> bool:
        """Returns whether the user gave processors or settings, which may rule tokens out.

        If so, the toy has no zero probabilities and a long prompt adds hardly any new n-gram.
        Otherwise a row could be left with no token at all.
        """
        subject = self.subject
        return bool(subject.processors or subject.draft_processors or subject.sampling)

    def _samples(self, divisor: int = 1) -> int:
        """Returns the number of samples for the toy, divided by `divisor` and rounded up."""
        return math.ceil((self.samples or TOY_SAMPLES) / divisor)

    @property
    def _keys(self) -> int:
        """Returns the number of random keys for the proposal check."""
        return max(KEYS, self._samples(100))

    def _with_strictness(self, finding: Finding) -> Finding:
        """Returns the finding, marked as failed if it is weaker than `strict` allows."""
        inexact = finding.check == "exact" and finding.figures.get("tolerance") != TOLERANCE
        unexamined = finding.check == "state" and finding.status == "skipped"
        if self.strict and finding.status != "crashed" and (inexact or unexamined):
            return dataclasses.replace(finding, status="failed")
        return finding


def _rewinds(model: Model) -> bool:
    """Returns whether a model's cache can take committed drafts back."""
    return can_rewind(jax.eval_shape(functools.partial(model.empty_cache, 1, 1)))


def _any_failed(findings: Iterable[Finding]) -> bool:
    """Returns whether any of the findings has the status "failed"."""
    return any(finding.status == "failed" for finding in findings)


def _skipped_if_undrafted(statistical: Finding) -> Finding:
    """Returns a statistical finding, marked as skipped if it failed only for lack of drafts."""
    if statistical.figures["proposed"] or statistical.counterexample:
        return statistical
    return dataclasses.replace(
        statistical, status="skipped", summary="nothing was drafted", figures={}
    )


def _enumerable_depth(harness: Harness, vocab_size: int) -> int:
    """Returns how many levels of the draft have few enough outcomes to be enumerated.

    Only a tree whose tokens are sampled is ever cut.
    """
    decoder, depth = harness.decoder, harness.decoder.extent.depth
    if not decoder.extent.branches or not reports_q(harness):
        return depth
    widths = (decoder.drafter.extent(levels).width for levels in range(1, depth + 1))
    return sum(vocab_size**width <= cases.MAX_DRAFTS for width in widths)


@functools.lru_cache(maxsize=16)
def _jitted(own: Step) -> Step:
    """Returns the round under `jax.jit`, which `sj.step` is already."""
    return own if own is step else jax.jit(own)
