"""The parts of a round, as one pytree."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int

from specjax import errors
from specjax.controllers import Controller, Outlook, Price
from specjax.core.context import Context, Extent, Feedback, Hidden
from specjax.core.processor import LogitsProcessor
from specjax.core.randomness import Chance, Purpose, Stream
from specjax.core.state import State, Status
from specjax.decoder.layouts import Layout, layout_named
from specjax.decoder.method import KLike, TreeLike, method_for
from specjax.drafters import Drafter
from specjax.drafters.by_name import DraftLike
from specjax.rules import AcceptanceRule
from specjax.sampling.policy import Policy, where_rows
from specjax.support.descriptions import models_in
from specjax.support.validation import is_list
from specjax_models import Model
from specjax_models.contract.model import States
from specjax_models.contract.versions import stamp_of
from specjax_models.devices.backends import Backend
from specjax_models.devices.forking import require_unforked

_PARTS = (
    "target",
    "drafter",
    "rule",
    "controller",
    "layout",
    "processors",
    "draft_processors",
    "chance",
)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Decoder:
    """The parts of a round. Weights are leaves: pass it to `jax.jit` as an argument.

    The keywords are those of `generate`, with one `k` for all rows.
    """

    target: Model
    drafter: Drafter
    rule: AcceptanceRule
    controller: Controller
    layout: Layout
    processors: tuple[LogitsProcessor, ...]
    draft_processors: tuple[LogitsProcessor, ...] | None
    chance: Chance
    extent: Extent

    def __init__(
        self,
        target: Model,
        *,
        draft: DraftLike = None,
        k: KLike = None,
        tree: TreeLike = None,
        rule: str | AcceptanceRule = "token",
        layout: str = "replay_frontier",
        processors: Sequence[LogitsProcessor] = (),
        draft_processors: Sequence[LogitsProcessor] | None = None,
    ) -> None:
        method = method_for(checked_target(target).card, draft, k, tree, rule)
        for model in models_in(method.drafter):
            if model.backend.placement.mesh not in (None, target.backend.placement.mesh):
                raise ValueError(
                    f"the draft {model.card.name!r} is on a mesh that the target is not on"
                )
        if draft_processors is not None:
            draft_processors = _processors("draft_processors", draft_processors)
        vars(self).update(
            vars(method),
            target=target,
            layout=layout_named(layout),
            processors=_processors("processors", processors),
            draft_processors=draft_processors if method.extent.width else None,
            chance=Chance(),
        )

    @property
    def k(self) -> int:
        """The width of a draft: k for a chain, all the nodes of a tree, and 0 without a drafter."""
        return self.extent.width

    def replace(self, **parts: Any) -> Self:
        """A decoder with some attributes swapped. Unlike the constructor, it checks nothing."""
        if unknown := parts.keys() - set(_PARTS):
            raise TypeError(f"replace takes {', '.join(_PARTS)}, not {min(unknown)}")
        return self.tree_unflatten([self.extent], (parts.get(n, getattr(self, n)) for n in _PARTS))

    def require_fit(self, state: State) -> None:
        """Raises if the shape of `state` shows that another decoder made it."""
        made = "the state was made by a decoder with"
        if (k := state.tally.tested.shape[1]) != self.k:
            raise errors.ScheduleMismatch(f"{made} {k} drafts a round, and this has {self.k}")
        own = jax.eval_shape(lambda controller: controller.init(1), self.controller)
        if str(jax.tree.structure(own)) != str(jax.tree.structure(state.controller)):
            raise errors.ScheduleMismatch(f"{made} another controller")
        if (state.frontier_logits is not None) != self.layout.retained:
            raise errors.LayoutMismatch(f"{made} another layout than {self.layout.name}")
        if state.stamps.shape[1] != 1 + len(models_in(self.drafter)):
            raise errors.DrafterMismatch(f"{made} another number of draft models")
        if len(state.processors) != len(self.processors):
            raise errors.ProcessorMismatch(f"{made} another number of processors")
        if len(state.draft_processors) != len(self.draft_processors or ()):
            raise errors.DraftProcessorMismatch(f"{made} another number of draft_processors")

    @property
    def backend(self) -> Backend:
        return self.target.backend

    @property
    def reads(self) -> tuple[int, ...]:
        return self.drafter.reads(self.target.card)

    @property
    def stamps(self) -> Int[Array, " models"]:
        """The versions of the target's weights, and of each draft model's."""
        return jnp.array([*map(stamp_of, [self.target, *models_in(self.drafter)])], jnp.int32)

    def halt_stale(self, state: State) -> State:
        """Stops the rows whose caches were filled by another version of the weights."""
        stale = state.running & (state.stamps != self.stamps[None, :]).any(axis=1)
        return state.replace(status=jnp.where(stale, jnp.int32(Status.STALE), state.status))

    def context(self, state: State) -> Context:
        """What the drafter may see."""
        # One draft fewer would fill the budget too, but the last token would then take other
        # draws, and a shorter budget would not give a prefix of a longer one's text.
        most = jnp.minimum(state.settings.k, state.remaining)

        def limit_for(drafter: Drafter) -> Int[Array, " batch"]:
            prices = (Price.of(each, self.target, self.extent.depth) for each in drafter.members)
            limits = (self.controller.limit(state.controller, price) for price in prices)
            return jnp.clip(functools.reduce(jnp.maximum, limits), 0, most).astype(jnp.int32)

        def go_on(
            drafts: Array | int, latest: Array, path: Array, drafter: Drafter = self.drafter
        ) -> Bool[Array, " batch"]:
            drafts, greedy = jnp.broadcast_to(drafts, most.shape), state.settings.temperature == 0
            price = Price.of(drafter, self.target, self.extent.depth)
            outlook = Outlook(drafts, latest, path, greedy)
            return self.controller.go_on(state.controller, price, outlook)

        return Context(
            tokens=state.tokens,
            length=state.length,
            prompt_length=state.prompt_length,
            settings=state.settings,
            limit=limit_for(self.drafter),
            extent=self.extent,
            vocab_size=self.target.card.vocab_size,
            policy=self.draft_policy(state),
            target=self.target,
            cache=state.cache,
            limit_for=Partial(limit_for),
            go_on=Partial(go_on),
            draw=Partial(type(self.rule).draw, self.rule),
        )

    def observe(self, state: State, feedback: Feedback, states: States) -> State:
        """Tells the controller and the drafter of a round whose tokens are in `state`."""
        after = self.controller.observe(state.controller, feedback)
        state = state.replace(
            controller=where_rows(feedback.published > 0, after, state.controller)
        )
        context, count = self.context(state), feedback.published
        rows = jnp.arange(len(count))[:, None]
        path = feedback.path[:, : self.extent.depth + 1]
        on_path = {layer: x[rows, path] for layer, x in states.items()}
        hidden = Hidden(state.length - 1 - count, count, on_path, path.shape[1])
        drafter_state = self.drafter.absorb(state.drafter, context, hidden)
        return state.replace(drafter=self.drafter.observe(drafter_state, context, feedback))

    def stream(self, state: State, purpose: Purpose) -> Stream:
        return self.chance.stream(state, purpose, self.backend.kernels)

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

    def tree_flatten(self) -> tuple[list[Any], tuple[Extent, type]]:
        require_unforked()  # no other Python runs when a compiled `step` is called
        # The class tells apart two targets that jax 0.10 would not: see `Part`.
        return [getattr(self, name) for name in _PARTS], (self.extent, type(self.target))

    @classmethod
    def tree_unflatten(cls, static: Sequence[Any], parts: Iterable[object]) -> Self:
        decoder = object.__new__(cls)
        vars(decoder).update(zip(_PARTS, parts, strict=True), extent=static[0])
        return decoder


def checked_decoder(decoder: Decoder) -> Decoder:
    require_unforked()
    if isinstance(decoder, Decoder):
        return decoder
    raise TypeError(f"decoder must be a Decoder, not a {type(decoder).__name__}")


def checked_target(target: Model) -> Model:
    require_unforked()
    if isinstance(target, Model):
        return target
    raise TypeError(
        f"target must be a model from specjax.load or from_function, not {target!r:.60}"
    )


def _processors(name: str, given: Sequence[LogitsProcessor]) -> tuple[LogitsProcessor, ...]:
    if is_list(given) and all(isinstance(item, LogitsProcessor) for item in given):
        return tuple(given)
    raise TypeError(f"{name} must be a list of LogitsProcessor instances, not {given!r:.60}")
