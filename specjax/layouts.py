"""Where the frontier's keys and values are between rounds. Both layouts give the same tokens."""

import abc
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.part import Part
from specjax.state import State
from specjax_models import Block, Cache, Model


class Layout(Part):
    """Blocks and paths come with the frontier at index 0, whether or not it is fed again."""

    name: ClassVar[str]
    #: The slots that the frontier takes in the cache of a running row, between rounds.
    retained: ClassVar[int]

    @abc.abstractmethod
    def verify(
        self, target: Model, state: State, block: Block
    ) -> tuple[Float[Array, "batch k+1 vocab"], Cache]:
        """The logits after each token of the block, and the cache with provisional slots."""

    def slots(self, path: Int[Array, "batch k+1"]) -> Int[Array, "batch _"]:
        """The provisional slots that hold a path."""
        return jnp.maximum(path[:, self.retained :] - self.retained, 0)

    def prepare(self, target: Model, state: State) -> State:
        """Readies a state whose cache holds all but the frontier for its next round."""
        return state


class ReplayFrontier(Layout):
    """The frontier goes through the target with the drafts: one pass of k + 1 tokens a round."""

    name = "replay_frontier"
    retained = 0

    def verify(
        self, target: Model, state: State, block: Block
    ) -> tuple[Float[Array, "batch k+1 vocab"], Cache]:
        return _score(target, state.cache, block)


class RetainedFrontier(Layout):
    """The frontier is cached and its logits are carried: a pass of k tokens, and one of 1."""

    name = "retained_frontier"
    retained = 1

    def verify(
        self, target: Model, state: State, block: Block
    ) -> tuple[Float[Array, "batch k+1 vocab"], Cache]:
        first = jnp.asarray(state.frontier_logits)[:, None]
        if block.tokens.shape[1] == 1:
            return first, state.cache
        drafts = Block(block.tokens[:, 1:], block.depth[:, 1:] - 1, block.visible[:, 1:, 1:])
        rest, cache = _score(target, state.cache, drafts)
        return jnp.concatenate([first, rest], axis=1), cache

    def prepare(self, target: Model, state: State) -> State:
        fed = state.running.astype(jnp.int32)  # a stopped row is not woken to fill its cache
        logits, cache = _score(target, state.cache, Block.chain(state.frontier[:, None], fed))
        return state.replace(
            cache=target.commit(cache, cache.length + fed),
            frontier_logits=jnp.where(state.running[:, None], logits[:, 0], 0),
        )


LAYOUTS: dict[str, Layout] = {kind.name: kind for kind in (ReplayFrontier(), RetainedFrontier())}


def layout_named(name: str) -> Layout:
    if isinstance(name, str) and name in LAYOUTS:
        return LAYOUTS[name]
    raise ValueError(f"unknown layout {name!r:.60}; give {' or '.join(LAYOUTS)}")


def _score(
    target: Model, cache: Cache, block: Block
) -> tuple[Float[Array, "batch width vocab"], Cache]:
    features, cache = target.extend(cache, block)
    return target.logits(features, block.live), cache
