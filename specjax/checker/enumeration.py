"""The law of an engine's whole output, from every outcome of every round.

A round's draws are a point in the unit cube. Running it at the lower corner of a box shows a
smaller box over which nothing changes, whose volume is that outcome's chance; the rest is split and
run in turn. Equal states are merged, so each is expanded once however it is reached.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8

from specjax.checker.harness import Harness
from specjax.checker.reference import Law, Tokens
from specjax.checker.scripted_streams import NotEnumerable, follow
from specjax.core.randomness import Purpose
from specjax.core.state import State, Status
from specjax.drafters import Drafter

MAX_OUTCOMES = 2_000_000
_SEQUENTIAL = (Purpose.ACCEPTANCE, Purpose.TERMINAL)  # proposals never reach into the next round


@dataclasses.dataclass(frozen=True)
class Enumeration:
    """A law for each request of the harness.

    Attributes:
        leaks: For each of the rule's streams, how far a round depends on draws that the counter
            did not pass. The laws assume that the next round's draws are new, so these must be 0.
    """

    laws: list[Law]
    leaks: dict[Purpose, float]
    outcomes: int


@dataclasses.dataclass(frozen=True)
class _Boxes:
    """Parts of the cube of draws, each for a round that starts from the state `node`."""

    node: Int[np.ndarray, " n"]
    lower: Float[np.ndarray, "n draws"]
    upper: Float[np.ndarray, "n draws"]

    def __getitem__(self, rows: Any) -> "_Boxes":
        return _Boxes(self.node[rows], self.lower[rows], self.upper[rows])

    def __len__(self) -> int:
        return len(self.node)

    def beyond(self, corner: Float[np.ndarray, "n draws"]) -> "_Boxes":
        """What is left without the part below `corner`: one box for each draw that was cut."""
        row, draw = np.nonzero(corner < self.upper)
        rest, corner, axis = self[row], corner[row], np.arange(corner.shape[1])
        lower = np.where(axis == draw[:, None], corner, rest.lower)
        return _Boxes(rest.node, lower, np.where(axis < draw[:, None], corner, rest.upper))


class _States:
    """The distinct states that were met, each as the bytes of one row."""

    def __init__(self, like: State) -> None:
        self.outputs: list[Tokens] = []
        self._like, self._rows = like, list[bytes]()
        self._numbers: dict[bytes, int] = {}

    def add(self, state: State) -> tuple[Int[np.ndarray, " n"], list[int]]:
        """Each row's number, and the numbers of the new states that have a round to run."""
        unread = ("counters", "generation", "tally")  # no round's outcome depends on these
        cleared = {name: jax.tree.map(np.zeros_like, getattr(state, name)) for name in unread}
        left = state.prompt_length + state.settings.max_new_tokens - state.length
        numbers, new = [], []
        for row, packed in enumerate(map(bytes, self._pack(state.replace(**cleared)))):
            if (number := self._numbers.setdefault(packed, len(self._rows))) == len(self._rows):
                self._rows.append(packed)
                output = state.tokens[row, state.prompt_length[row] : state.length[row]]
                self.outputs.append(tuple(output.tolist()))
                if state.status[row] == Status.RUNNING and left[row] >= 0:
                    new.append(number)
            numbers.append(number)
        return np.array(numbers), new

    def get(self, numbers: Int[np.ndarray, " n"]) -> State:
        packed = np.frombuffer(b"".join(self._rows[i] for i in numbers.tolist()), np.uint8)
        columns, leaves = packed.reshape(len(numbers), -1), []
        for like in jax.tree.leaves(self._like):
            own, columns = np.split(columns, [like[0].nbytes], axis=1)
            leaves.append(own.copy().view(like.dtype).reshape(len(numbers), *like.shape[1:]))
        return jax.tree.unflatten(jax.tree.structure(self._like), leaves)

    def _pack(self, state: State) -> UInt8[np.ndarray, "n bytes"]:
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(self._like), strict=True)
        leaves = (np.ascontiguousarray(leaf, like.dtype) for leaf, like in pairs if leaf.size)
        return np.concatenate([x.reshape(len(x), -1).view(np.uint8) for x in leaves], axis=1)


def enumerate_laws(harness: Harness) -> Enumeration:
    """Runs in the widest floats that JAX has on. Raises `NotEnumerable`."""
    states = _States(harness.first)
    roots, unexpanded = states.add(harness.first)
    parts = list(zip(*_outcomes(harness, states, unexpanded), strict=True))
    node, successor, chance, shifts = map(np.concatenate, parts)

    # Sums are exact, or their rounding would grow with the number of outcomes.
    edges, group = np.unique(np.stack([node, successor], axis=1), axis=0, return_inverse=True)
    groups = np.split(np.argsort(group.ravel()), np.bincount(group.ravel()).cumsum()[:-1])
    moves: dict[int, dict[int, float]] = collections.defaultdict(dict)
    for (source, destination), members in zip(edges.tolist(), groups, strict=True):
        moves[source][destination] = math.fsum(chance[members])
    leaks = {p: float(abs(np.bincount(group.ravel(), shifts[:, p])).max()) for p in _SEQUENTIAL}
    return Enumeration([_law(root, moves, states.outputs) for root in roots], leaks, len(node))


def _outcomes(
    harness: Harness, states: _States, unexpanded: list[int]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Batches of outcomes: their state, successor, chance, and `_shifts`."""
    shape = (len(Purpose), max(2, _drafters(harness.decoder.drafter) - 1) * (harness.decoder.k + 1))

    def whole(nodes: Sequence[int]) -> _Boxes:
        cube = np.zeros((len(nodes), math.prod(shape)))
        return _Boxes(np.array(nodes, int), cube, cube + 1)

    def step(boxes: _Boxes) -> tuple[State, Float[np.ndarray, "n draws"]]:
        full = boxes[np.resize(np.arange(len(boxes)), harness.batch)]
        start = states.get(full.node)
        state, corner = follow(
            full.lower.reshape(-1, *shape),
            lambda chance: harness.step(harness.decoder.replace(chance=chance), start)[0],
        )
        corner = np.minimum(corner.reshape(full.upper.shape), full.upper)
        return jax.tree.map(lambda x: x[: len(boxes)], (state, corner))

    stack, count = [whole(unexpanded)], 0
    while boxes := _pop(stack, harness.batch):
        if (count := count + len(boxes)) > MAX_OUTCOMES:
            raise NotEnumerable(f"more than {MAX_OUTCOMES:,} outcomes; try a lower k or vocab_size")
        state, corner = step(boxes)
        successors, unexpanded = states.add(state)
        stack += [boxes.beyond(corner), whole(unexpanded)]
        lower, upper = (x.reshape(-1, *shape) for x in (boxes.lower, corner))
        chance = (upper - lower).prod(axis=(1, 2))
        yield boxes.node, successors, chance, chance[:, None] * _shifts(state, lower, upper)


def _drafters(drafter: Drafter) -> int:
    """It and those inside it, each of which may have a lane of draws."""
    inside = jax.tree.leaves(drafter, lambda x: isinstance(x, Drafter) and x is not drafter)
    return 1 + sum(_drafters(each) for each in inside if isinstance(each, Drafter))


def _pop(stack: list[_Boxes], size: int) -> _Boxes | None:
    """Up to `size` boxes from the top, or None at the end."""
    taken: list[_Boxes] = []
    while stack and (room := size - sum(map(len, taken))):
        top = stack.pop()
        taken.append(top[:room])
        stack += [top[room:]] if len(top) > room else []
    if not sum(map(len, taken)):
        return None
    return _Boxes(
        *(np.concatenate(x) for x in zip(*(vars(b).values() for b in taken), strict=True))
    )


def _shifts(
    successor: State,
    lower: Float[np.ndarray, "n purpose draws"],
    upper: Float[np.ndarray, "n purpose draws"],
) -> Float[np.ndarray, "n purpose"]:
    """By what share each outcome's chance would change if a stream's unspent draws were skewed.

    Summed over the ways to a successor, that is 0 if it does not depend on those draws. Each draw
    has a skew of its own, so that no dependence cancels by symmetry.
    """
    number = np.arange(lower.shape[2])
    unspent = number >= np.asarray(successor.counters)[:, :, None]
    unspent &= (np.asarray(successor.status) == Status.RUNNING)[:, None, None]
    unspent &= upper - lower < 1
    power = np.broadcast_to(1 + 1 / np.sqrt(number + 2), lower.shape)[unspent]
    low, high, ratio = lower[unspent], upper[unspent], np.ones_like(lower)
    ratio[unspent] = (high**power - low**power) / (high - low)
    return ratio.prod(axis=2) - 1


def _law(root: int, moves: dict[int, dict[int, float]], outputs: Sequence[Tokens]) -> Law:
    law: dict[Tokens, float] = collections.defaultdict(float)
    masses = {root: 1.0}
    while masses:
        following: dict[int, float] = collections.defaultdict(float)
        for node, mass in masses.items():
            for successor, chance in moves.get(node, {node: 1.0}).items():
                if len(outputs[successor]) > len(outputs[node]):
                    following[successor] += mass * chance
                else:  # the end, or a faulty round that published nothing
                    law[outputs[successor]] += mass * chance
        masses = following
    return dict(law)
