"""Which checks run, on which models."""

import dataclasses
import functools
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.chat import ChatOptions
from specjax.checker.bench import Bench, Step
from specjax.checker.cases import MAX_DRAFTS, enumerable, toy_requests
from specjax.checker.exact import check_exact
from specjax.checker.greedy import check_greedy
from specjax.checker.invariants import check_state
from specjax.checker.report import TOLERANCE, Finding
from specjax.checker.statistical import check_statistical
from specjax.checker.subject import Rote, Subject
from specjax.checker.toy import toy_card, toy_pair
from specjax.code_space import make_room
from specjax.layouts import LAYOUTS
from specjax.requests import Request, make_requests
from specjax.round import propose, step
from specjax_models import Model
from specjax_models.backends import Backend

MAX_K = 32
NARROW, WIDE = 4, 256  # the toys' vocabularies
TOY_SAMPLES, REAL_SAMPLES = 200_000, 512

_LIBRARIES = ("stdlib", "purelib")
_UNSERVED = (ValueError, TypeError, IndexError, AttributeError)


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
            if served and layout == layouts[0] and all(f.status != "failed" for f in own):
                own += self._on_other_toys(layout)
            if self.target is not None:
                on = self.target.backend.placement  # no toy can stand in for a mesh
                with on.entered():
                    own += self._on_target(
                        self.target, layout, statistical=not served or on.mesh is not None
                    )
            findings += own
        return findings

    def _on_toy(self, layout: str) -> tuple[list[Finding], bool]:
        """The findings, and whether the toy could stand in for a target."""
        rng = np.random.default_rng(self.seed)
        size = self.vocab_size or NARROW
        name = toy_card(size).name

        def unserved(cause: str) -> tuple[list[Finding], bool]:
            summary = f"the toy cannot stand in for the target: {cause}"
            return [self._judged(_skipped("exact", name, layout, summary))], False

        try:
            bench, enumerated = self._benches(self.subject, size, layout, rng)
            statistical = check_statistical(bench, self.samples or TOY_SAMPLES, rng)
        except _UNSERVED as error:
            if self.target is not None:
                return unserved(_cause(error))
            error.add_note(
                f"It was raised{_place(error)} on the checker's {name}. "
                "If the code needs other tokens, give vocab_size or a real target."
            )
            raise
        if self.target and not statistical.figures["accepted"] and not statistical.counterexample:
            return unserved("no draft was accepted")
        if not statistical.figures["proposed"]:
            return [statistical], True
        return [
            self._judged(_enumerate(bench, enumerated)),
            statistical,
            check_state(bench, rng),
        ], True

    def _on_other_toys(self, layout: str) -> Iterator[Finding]:
        """Some faults need more tokens, such as a top-k, or drafts that have no logits."""
        rng, subject, samples = np.random.default_rng(self.seed), self.subject, self.samples
        trials = [(subject, WIDE, "")] if self.vocab_size is None else []
        if subject.draft is None and not isinstance(subject.rule, str):
            rote = dataclasses.replace(subject, draft=Rote(), tree=None, k=self.depth)
            trials.append((rote, self.vocab_size or NARROW, " with point-mass drafts"))
        for each, size, remark in trials:
            name = toy_card(size).name
            try:
                bench, enumerated = self._benches(each, size, layout, rng)
                found = [check_statistical(bench, -(-(samples or TOY_SAMPLES) // 10), rng)]
                found += [check_exact(enumerated)] if enumerated else []
            except _UNSERVED as error:
                found = [_skipped("statistical", name, layout, f"it does not run: {_cause(error)}")]
            if found[0].figures.get("proposed") == 0:
                found = [_skipped("statistical", name, layout, "nothing was drafted")]
            yield from (dataclasses.replace(f, model=f.model + remark) for f in reversed(found))

    def _on_target(self, target: Model, layout: str, *, statistical: bool) -> Iterator[Finding]:
        rng = np.random.default_rng(self.seed)
        requests = [dataclasses.replace(r, k=self.depth) for r in self.real_requests]
        decoder = self.subject.around(target, layout)
        greedy = Bench(decoder, _jit(self.subject.step), requests, len(requests))
        hot = [dataclasses.replace(r, temperature=self.temperatures[0]) for r in requests]
        if statistical:
            budget = min(hot[0].max_new_tokens, self.depth + 1)
            short = [dataclasses.replace(hot[0], max_new_tokens=budget)]
            bench = dataclasses.replace(greedy, requests=short, batch=8)
            yield check_statistical(bench, self.samples or REAL_SAMPLES, rng)
        yield check_state(dataclasses.replace(greedy, requests=hot), rng)
        yield check_greedy(greedy, rng)

    def _benches(
        self, subject: Subject, size: int, layout: str, rng: np.random.Generator
    ) -> tuple[Bench, Bench | None]:
        """One to sample, and one to enumerate if the vocabulary allows it."""
        options = {"k": self.depth, "max_new_tokens": 1, **subject.sampling}
        (like,) = make_requests(toy_card(size), [0], options, chat=ChatOptions())
        requests = toy_requests(rng, size, like, self.temperatures)
        # A processor could rule out all that a row with zeros has left.
        zeros = not (subject.processors or subject.draft_processors or subject.sampling)
        pair = toy_pair(rng, size, requests[0].tokens, requests[0].max_new_tokens, zeros=zeros)
        batch = min(2048, 2**18 // size)
        bench = Bench(subject.around_toy(pair, layout), _jit(subject.step), requests, batch)
        on_cpu = subject.around_toy(
            [t.replace(backend=Backend("cpu", "xla")) for t in pair], layout
        )
        few = enumerable(requests, size, _deepest(bench, size))
        return bench, dataclasses.replace(bench, decoder=on_cpu, requests=few) if few else None

    def _judged(self, exact: Finding) -> Finding:
        if self.strict and exact.figures.get("tolerance") != TOLERANCE:
            return dataclasses.replace(exact, status="failed")
        return exact


def _deepest(bench: Bench, vocab_size: int) -> int:
    """How many levels of a sampled tree have few enough outcomes to be enumerated."""
    decoder, depth = bench.decoder, bench.decoder.extent.depth
    if (
        not decoder.extent.branches
        or jax.eval_shape(propose, decoder, bench.first)[1].logits is None
    ):
        return depth
    widths = (decoder.drafter.extent(levels).width for levels in range(1, depth + 1))
    return sum(vocab_size**width <= MAX_DRAFTS for width in widths)


def _skipped(check: Any, model: str, layout: str, summary: str) -> Finding:
    return Finding(check=check, model=model, layout=layout, status="skipped", summary=summary)


def _enumerate(bench: Bench, enumerated: Bench | None) -> Finding:
    if enumerated is None:
        return bench.finding("exact", None, "the vocabulary or the tree is too large to enumerate")
    return check_exact(enumerated)


def _cause(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{first_line:.200}{_place(error)}"


def _place(error: Exception) -> str:
    """The innermost line of the user's own code, if that lies inside the check."""
    libraries = [str(Path(__file__).parents[1]), *(sysconfig.get_path(n) for n in _LIBRARIES)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not any(map(path.is_relative_to, libraries)) and not frame.filename.startswith(
            "<frozen"
        ):
            return f" at line {frame.lineno} of {path.name}"
    return ""


@functools.lru_cache(maxsize=16)
def _jit(own: Step) -> Step:
    return own if own is step else jax.jit(own)
