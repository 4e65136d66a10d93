"""Acceptance at every k, from one pass of both models along the target's own text.

Under the token rule, a position that ends up with the token y kept its draft with probability
min(1, q(y) / p(y)). A kept draft is y itself, so later drafts follow the text too. Given the text,
the positions are therefore independent trials, and the rounds at any k are a sum over them.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from specjax.core.draft import Draft
from specjax.core.randomness import Stream
from specjax.core.scores import Scores
from specjax.coupling import capped_ratio
from specjax.decoder.decoder import checked_target
from specjax.drafters.by_name import DraftLike, as_drafter
from specjax.drafters.cached import Cached
from specjax.drafters.tables import Table
from specjax.generation.api import generate
from specjax.inputs.chat import TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords
from specjax.inputs.prompts import Prompt
from specjax.ledger.costs import Costs
from specjax.ledger.counts import Counts
from specjax.ledger.ledger import Ledger
from specjax.rules import AcceptanceRule, Decision
from specjax.rules.token import up_to_first_failure
from specjax.support.validation import MAX_K, integer
from specjax_models import Model


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Estimate:
    """For chains of a fixed k under the token rule.

    Attributes:
        tokens: The target's text for each prompt, as plain decoding gives it.
        chances: For each of those tokens, the chance that it was an accepted draft, if drafted.
        exact: Whether the drafter's q depends on the text alone, and not on where a round began.
            The estimate is then a real run's expectation, given its text. Otherwise it takes every
            draft to be as good as a round's first.
    """

    tokens: list[list[int]] = dataclasses.field(repr=False)
    chances: list[Float[np.ndarray, " tokens"]] = dataclasses.field(repr=False)
    exact: bool

    @property
    def alpha(self) -> float:
        """The mean chance. It estimates Leviathan et al.'s alpha, the mean sum of min(p, q)."""
        return float(np.concatenate(self.chances).mean())

    def counts(self, k: int) -> Counts:
        k = integer("k", k, maximum=MAX_K)
        closed, cut = np.sum([_expected_rounds(each, k) for each in self.chances], axis=0).tolist()
        return Counts(tuple(closed), tuple(cut))

    def tokens_per_round(self, k: int) -> float:
        return (counts := self.counts(k)).tokens / counts.rounds

    def ledger(self, k: int, costs: Costs | None = None) -> Ledger:
        """Its rates are those of this k: rounds begin in other places under another."""
        return Ledger.from_counts(self.counts(k), sum(map(bool, self.tokens)), costs)


def estimate(
    target: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    draft: DraftLike,
    max_new_tokens: int | Sequence[int] = 128,
    temperature: float | Sequence[float] = 0.0,
    seed: int | Sequence[int | None] | None = 0,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    batch_size: int = 8,
    progress: bool = True,
    **sampling: Unpack[Sampling],
) -> Estimate:
    """Generates the target's text once, and scores the drafter at each of its tokens.

    The keywords are those of `generate`.
    """
    drafter = as_drafter(draft, checked_target(target).card)
    if draft is None or drafter.extent(1).branches:
        raise ValueError("an estimate needs a draft that makes chains, such as a smaller model")
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    options |= {"seed": seed, "chat": chat, "batch_size": batch_size, "progress": progress}
    options |= {"chat_template_kwargs": chat_template_kwargs, "tools": tools}
    options |= checked_keywords("estimate", sampling)
    results = generate(target, prompts, draft=drafter, k=1, rule=_Shadow(), **options)
    if not any(result.tokens for result in results):
        raise ValueError("an estimate needs at least one token")
    return Estimate(
        tokens=[result.tokens for result in results],
        chances=[
            np.array([sum(d.ratio for d in r.drafts) for r in x.trace], float) for x in results
        ],
        exact=isinstance(drafter, Cached | Table),
    )


class _Shadow(AcceptanceRule):
    """Keeps no draft, draws y from p, and logs min(1, q(y) / p(y)) as the draft's chance."""

    exact = True

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        undrafted = draft.replace(count=0 * draft.count)
        plain = up_to_first_failure(scores.p, undrafted, undrafted.drafted, terminal)
        own = plain.token[:, None]
        p, q = draft.replace(tokens=own).probabilities(scores.p)
        q = q if draft.logits is not None else (draft.tokens == own).astype(p.dtype)
        return plain.replace(draws=jnp.ones_like(plain.draws), chances=capped_ratio(q, p))


def _expected_rounds(chances: Float[np.ndarray, " tokens"], k: int) -> Float[np.ndarray, "2 k+1"]:
    """Of one text, those that are closed and those that are cut, by their accepted drafts."""
    size = len(chances)
    found, begins = np.zeros((2, k + 1)), np.zeros(size + 1)
    begins[0] = 1
    for start in range(size):
        ahead = chances[start : start + k]
        passed = begins[start] * np.cumprod([1, *ahead])
        ends = passed * np.append(1 - ahead, 1)
        if start + len(ahead) == size:
            found[1, len(ahead)] += ends[-1]
            ends = ends[:-1]
        found[0, : len(ends)] += ends
        begins[start + 1 : start + 1 + len(ends)] += ends
    return found
