"""The parts of a round, as one pytree."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax import errors
from specjax.arguments import MAX_K, integer, is_list
from specjax.drafters import Context, Drafter, ModelDrafter, NoDrafter
from specjax.layouts import Layout, layout_named
from specjax.processing import LogitsProcessor, Policy
from specjax.randomness import Chance, Purpose, Stream
from specjax.rules import RULES, AcceptanceRule
from specjax.state import State
from specjax_models import Model

_PARTS = ("target", "drafter", "rule", "layout", "processors", "draft_processors", "chance")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Decoder:
    """A target, a drafter and a rule. Weights are leaves: pass it to `jax.jit` as an argument.

    Args:
        target: The model whose output is wanted.
        draft: A model with the same token mapping, a `Drafter`, or None for plain decoding.
        k: The most drafts in a round. Without a draft it is 0.
        rule: "token", or an `AcceptanceRule`.
        layout: "replay_frontier" or "retained_frontier".
        processors: `LogitsProcessor`s for the target, in order. The temperature comes after them.
        draft_processors: The drafter's, where they are not the target's.
    """

    target: Model
    drafter: Drafter
    rule: AcceptanceRule
    layout: Layout
    processors: tuple[LogitsProcessor, ...]
    draft_processors: tuple[LogitsProcessor, ...] | None
    chance: Chance
    k: int

    def __init__(
        self,
        target: Model,
        *,
        draft: Model | Drafter | None = None,
        k: int = 4,
        rule: str | AcceptanceRule = "token",
        layout: str = "replay_frontier",
        processors: Sequence[LogitsProcessor] = (),
        draft_processors: Sequence[LogitsProcessor] | None = None,
    ) -> None:
        k = integer("k", k, maximum=MAX_K)
        drafter = as_drafter(draft)
        drafter.check(checked_target(target).card)
        if draft_processors is not None:
            draft_processors = _processors("draft_processors", draft_processors)
        if draft is None or k == 0:
            drafter, draft_processors, k = NoDrafter(), None, 0
        vars(self).update(
            target=target,
            drafter=drafter,
            rule=_rule(rule),
            layout=layout_named(layout),
            processors=_processors("processors", processors),
            draft_processors=draft_processors,
            chance=Chance(),
            k=k,
        )

    def replace(self, **parts: Any) -> Self:
        """A decoder with some attributes swapped. Unlike the constructor, it checks nothing."""
        if unknown := parts.keys() - set(_PARTS):
            raise TypeError(f"replace takes {', '.join(_PARTS)}, not {min(unknown)}")
        return self.tree_unflatten(self.k, (parts.get(n, getattr(self, n)) for n in _PARTS))

    def require_fit(self, state: State) -> None:
        """Raises if the shape of `state` shows that another decoder made it."""
        made = "the state was made by a decoder with"
        if (k := state.tally.tested.shape[1]) != self.k:
            raise errors.ScheduleMismatch(f"{made} k={k}, and this one has {self.k}")
        if (state.frontier_logits is not None) != self.layout.retained:
            raise errors.LayoutMismatch(f"{made} another layout than {self.layout.name}")
        if len(state.processors) != len(self.processors):
            raise errors.ProcessorMismatch(f"{made} another number of processors")
        if len(state.draft_processors) != len(self.draft_processors or ()):
            raise errors.DraftProcessorMismatch(f"{made} another number of draft_processors")

    def context(self, state: State) -> Context:
        """What the drafter may see."""
        # One draft fewer would fill the budget too, but the last token would then take other
        # draws, and a shorter budget would not give a prefix of a longer one's text.
        limit = jnp.minimum(state.settings.k, state.remaining)
        sizes, policy = (self.k, self.target.card.vocab_size), self.draft_policy(state)
        text = (state.tokens, state.length, state.prompt_length)
        return Context(*text, state.settings, limit, *sizes, policy)

    def stream(self, state: State, purpose: Purpose) -> Stream:
        return self.chance.stream(state, purpose, self.target.backend.kernels)

    def target_policy(self, state: State) -> Policy:
        usual = (state.settings, state.history, self.target.card)
        return Policy(self.processors, state.processors, *usual)

    def draft_policy(self, state: State) -> Policy:
        policy = self.target_policy(state).replace(settings=state.settings.for_draft())
        if self.draft_processors is None:
            return policy
        return policy.replace(processors=self.draft_processors, states=state.draft_processors)

    def start_processors(self, state: State) -> State:
        """Both models' processors after the prompts, which must be all that `state` holds."""
        bare = state.replace(processors=(), draft_processors=())
        prompts = self.replace(processors=(), draft_processors=None).context(bare)
        return state.replace(
            processors=tuple(each.init(prompts) for each in self.processors),
            draft_processors=tuple(each.init(prompts) for each in self.draft_processors or ()),
        )

    def advance_processors(self, state: State, tokens: Int[Array, "batch n"]) -> State:
        """Both models' processors after `tokens`, of which a negative one is padding."""
        if self.draft_processors is not None:
            state = state.replace(draft_processors=self.draft_policy(state).after(tokens).states)
        return state.replace(processors=self.target_policy(state).after(tokens).states)

    def tree_flatten(self) -> tuple[list[Any], int]:
        return [getattr(self, name) for name in _PARTS], self.k

    @classmethod
    def tree_unflatten(cls, k: int, parts: Iterable[object]) -> Self:
        decoder = object.__new__(cls)
        vars(decoder).update(zip(_PARTS, parts, strict=True), k=k)
        return decoder


def checked_decoder(decoder: Decoder) -> Decoder:
    if isinstance(decoder, Decoder):
        return decoder
    raise TypeError(f"decoder must be a Decoder, not a {type(decoder).__name__}")


def checked_target(target: Model) -> Model:
    if isinstance(target, Model):
        return target
    raise TypeError(f"target must be a model from specjax.load, not {target!r:.60}")


def as_drafter(draft: Model | Drafter | None) -> Drafter:
    if draft is None:
        return NoDrafter()
    if isinstance(draft, Drafter):
        return draft
    if isinstance(draft, Model):
        return ModelDrafter(draft)
    raise TypeError(f"draft must be a model from specjax.load or a Drafter, not {draft!r:.60}")


def _rule(rule: str | AcceptanceRule) -> AcceptanceRule:
    if isinstance(rule, AcceptanceRule):
        return rule
    if isinstance(rule, str) and rule in RULES:
        return RULES[rule]
    raise ValueError(f"unknown rule {rule!r}; give {', '.join(RULES)} or an AcceptanceRule")


def _processors(name: str, given: Sequence[LogitsProcessor]) -> tuple[LogitsProcessor, ...]:
    if is_list(given) and all(isinstance(item, LogitsProcessor) for item in given):
        return tuple(given)
    raise TypeError(f"{name} must be a list of LogitsProcessor instances, not {given!r:.60}")
