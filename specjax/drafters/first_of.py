"""Several drafters as one."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int

from specjax.core.context import Context, Extent, Feedback, Hidden
from specjax.core.draft import Draft, point_mass
from specjax.core.randomness import Stream
from specjax.drafters.base import Drafter
from specjax.support.validation import is_list
from specjax.trees.base import Shape
from specjax_models import Card


class FirstOf(Drafter):
    """In each row, the first of `drafters` that has a proposal wins.

    Those after it get a limit of 0 there, and catch up when they are next asked. Each has draws
    of its own, since one that was passed over by chance must tell nothing about the next.
    """

    drafters: Sequence[Drafter]

    def init(self, context: Context) -> tuple[Any, ...]:
        return tuple(drafter.init(_own(drafter, context)) for drafter in self.drafters)

    def propose(
        self, state: tuple[Any, ...], context: Context, stream: Stream
    ) -> tuple[Draft, tuple[Any, ...]]:
        drafts, states = [], []
        for index, (drafter, before) in enumerate(zip(self.drafters, state, strict=True)):
            own = _own(drafter, context)
            draft, after = drafter.propose(before, own, stream.lane(index, len(state)))
            cache = context.cache if draft.cache is None else draft.cache
            drafts.append(draft := draft.conformed(own))
            states.append(after)
            context = context.replace(cache=cache, limit=context.limit * (draft.size == 0))

        rows = jnp.arange(len(context.length))
        winner = jnp.stack([draft.size > 0 for draft in drafts]).argmax(axis=0)
        alike = [_like(draft, drafts, context) for draft in drafts]
        chosen = jax.tree.map(lambda *leaves: jnp.stack(leaves)[winner, rows], *alike)
        return chosen.replace(cache=context.cache), tuple(states)

    def reads(self, target: Card) -> tuple[int, ...]:
        return tuple(sorted({layer for each in self.drafters for layer in each.reads(target)}))

    def absorb(self, state: tuple[Any, ...], context: Context, hidden: Hidden) -> tuple[Any, ...]:
        pairs = zip(self.drafters, state, strict=True)
        return tuple(each.absorb(own, _own(each, context), hidden) for each, own in pairs)

    def observe(
        self, state: tuple[Any, ...], context: Context, feedback: Feedback
    ) -> tuple[Any, ...]:
        pairs = zip(self.drafters, state, strict=True)
        return tuple(each.observe(own, _own(each, context), feedback) for each, own in pairs)

    def check(self, target: Card) -> None:
        given = self.drafters
        if not (is_list(given) and given and all(isinstance(each, Drafter) for each in given)):
            raise ValueError(
                "FirstOf takes a list of Drafters; for names and models, give the list as draft="
            )
        for drafter in given:
            drafter.check(target)

    def extent(self, k: int | None) -> Extent:
        depth = max(drafter.extent(k).depth for drafter in self.drafters)
        extents = [drafter.extent(depth) for drafter in self.drafters]
        branches, picked = any(e.branches for e in extents), any(e.picked for e in extents)
        return Extent(depth, max(e.width for e in extents), branches, picked)

    def with_tree(self, tree: Shape) -> Self | None:
        """Those that can grow the tree do, and the others draft as before."""
        grown = [drafter.with_tree(tree) for drafter in self.drafters]
        drafters = tuple(new or old for new, old in zip(grown, self.drafters, strict=True))
        return self.replace(drafters=drafters) if any(grown) else None

    @property
    def members(self) -> Sequence[Drafter]:
        return [member for drafter in self.drafters for member in drafter.members]

    def label(self, greedy: bool) -> str:
        return ", then ".join(drafter.label(greedy) for drafter in self.drafters)

    def counts(self, state: tuple[Any, ...]) -> Mapping[str, Int[Array, " batch"]]:
        totals: dict[str, Any] = collections.defaultdict(int)
        for drafter, own in zip(self.drafters, state, strict=True):
            for name, count in drafter.counts(own).items():
                totals[name] += count
        return dict(totals)


def _own(drafter: Drafter, context: Context) -> Context:
    extent = drafter.extent(context.extent.depth)
    limit = jnp.minimum(jnp.minimum(context.limit, extent.depth), context.limit_for(drafter))
    go_on = Partial(lambda *outlook, drafter=drafter: context.go_on(*outlook, drafter=drafter))
    return context.replace(extent=extent, limit=limit, go_on=go_on)


def _like(draft: Draft, others: Sequence[Draft], context: Context) -> Draft:
    """The draft at full width, with every optional field that any of the others has."""

    def padded(x: Array, value: int = 0) -> Array:
        widths = [(0, 0), (0, context.k - x.shape[1]), (0, 0)]
        return jnp.pad(x, widths[: x.ndim], constant_values=value)

    fields: dict[str, Any] = {}
    if any(other.logits is not None for other in others):
        q = point_mass(draft.tokens, context.vocab_size) if draft.logits is None else draft.logits
        fields["logits"] = padded(q)
    if any(other.parents is not None for other in others):
        fields["parents"] = padded(draft.parent_nodes - 1, -1)
    if any(other.probes is not None for other in others):
        fields["probes"] = draft.size - draft.count
    return Draft(padded(draft.tokens), draft.count, **fields)
