"""This module plans the tree that gives the most tokens per round (Sequoia; Chen et al., 2024).

It assumes that a node's b-th child is the accepted one with a probability that depends on b alone.
The `acceptance` arguments list those probabilities, and `measure` estimates them.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float, Int

from specjax.support.validation import MAX_K, integer, is_list, plain, real
from specjax.trees.fixed import Tree


class _Traced(Protocol):
    """A `_Traced` is a result of `generate`, of which only the trace is needed here."""

    @property
    def trace(self) -> Iterable[Any]:
        """Returns the record of each round."""


def measure(results: _Traced | Iterable[_Traced]) -> list[float]:
    """Returns how often a node's first, second, ... child was accepted in these results.

    Entry b is a share of the nodes that verification reached and that had a b-th child. The results
    should come from a wide tree, such as `tree=[8]`, at the temperature to plan for.

    Raises:
        ValueError: If the results hold no drafts.
    """
    results = results if isinstance(results, Iterable) else [results]
    offered, accepted = collections.Counter[int](), collections.Counter[int]()
    for round_ in (round_ for result in results for round_ in result.trace):
        reached = {None, *(i for i, d in enumerate(round_.drafts) if d.verdict == "accepted")}
        for node in reached:
            children = [draft for draft in round_.drafts if draft.parent == node]
            offered.update(range(len(children)))
            accepted.update(b for b, draft in enumerate(children) if draft.verdict == "accepted")
    if not offered:
        raise ValueError("these results hold no drafts to measure")
    shares = [accepted[rank] / offered[rank] for rank in range(len(offered))]
    # Ranks may have been counted over different nodes, so their shares can add up to more than 1.
    return [share / max(1, sum(shares)) for share in shares]


def expected_tokens(tree: Tree | Sequence[int], acceptance: Sequence[float]) -> float:
    """Returns the expected number of tokens that one round with this tree publishes.

    That is the sum, over the frontier and all drafts, of the probability of reaching each.

    Args:
        tree: A `Tree`, or the number of children at each depth.
        acceptance: The probability that each of a node's children is the accepted one.
    """
    tree = tree if isinstance(tree, Tree) else Tree.of(tree)
    chances, reach = _checked_acceptance(acceptance), {-1: 1.0}
    for index, parent in enumerate(tree.parents):
        rank = tree.parents[:index].count(parent)
        reach[index] = reach[parent] * (chances[rank] if rank < len(chances) else 0)
    return float(sum(reach.values()))


def plan(acceptance: Sequence[float], size: int, *, depth: int | None = None) -> Tree:
    """Returns the tree that gives the most tokens per round, among those up to a given size.

    Args:
        acceptance: The probability that each of a node's children is the accepted one.
        size: The most drafts. The paper's n counts the root too, and is `size + 1`.
        depth: The most levels. By default there is no limit.
    """
    size = integer("size", size, minimum=1, maximum=MAX_K)
    depth = size if depth is None else min(size, integer("depth", depth, minimum=1))
    return _BestTrees(_checked_acceptance(acceptance), size, depth).tree(size, depth)


def fastest(
    acceptance: Sequence[float], verify_costs: Mapping[int, float], draft_cost: float
) -> Tree:
    """Returns the tree that gives the most tokens for its cost.

    Args:
        acceptance: The probability that each of a node's children is the accepted one.
        verify_costs: Maps each number of drafts to consider to the cost of verifying that many.
        draft_cost: The cost of drafting one level, in the same unit.
    """
    if not isinstance(verify_costs, Mapping) or not verify_costs:
        raise ValueError(f"verify_costs must map sizes to costs, not {verify_costs!r:.60}")
    costs = {
        integer("a size", size, minimum=1, maximum=MAX_K): real(
            "a cost", cost, minimum=1e-30, maximum=1e30
        )
        for size, cost in verify_costs.items()
    }
    step = real("draft_cost", draft_cost, maximum=1e30)
    plans = _BestTrees(_checked_acceptance(acceptance), max(costs), max(costs))
    options = [(size, depth) for size in sorted(costs) for depth in range(1, size + 1)]
    return plans.tree(*max(options, key=lambda o: plans.value(*o) / (costs[o[0]] + o[1] * step)))


class _BestTrees:
    """A `_BestTrees` finds the best tree of every size and depth, by dynamic programming.

    `_values[d][n]` is the expected number of tokens of the best tree with n drafts and d levels.
    `_shares[d - 1][b][n]` is how many drafts go to the b-th child and its subtree, if n are left
    for that child and its later siblings.
    """

    def __init__(self, chances: Sequence[float], size: int, depth: int) -> None:
        sizes = np.arange(size + 1)
        # rest[n, m] is what is left of n drafts once one child's subtree has taken m.
        rest = sizes[:, None] - sizes[None, :]
        self._values: list[Float[np.ndarray, " sizes"]] = [np.ones(size + 1)]
        self._shares: list[list[Int[np.ndarray, " sizes"]]] = []
        for _ in range(depth):
            later = np.zeros(size + 1)  # the most tokens that the later siblings can give
            shares: list[Int[np.ndarray, " sizes"]] = []
            for chance in reversed(chances[:size]):
                options = chance * np.roll(self._values[-1], 1)[None, :] + later[rest]
                # A child that gets no drafts is absent, and so are all its later siblings.
                options[rest < 0], options[:, 0] = -np.inf, 0
                later = options.max(axis=1)
                shares.insert(0, options.argmax(axis=1))
            self._values.append(1 + later)
            self._shares.append(shares)
            if np.array_equal(self._values[-1], self._values[-2]):
                break

    def value(self, size: int, depth: int) -> float:
        """Returns the expected tokens per round of the best tree of this size and depth."""
        return float(self._values[min(depth, len(self._shares))][size])

    def tree(self, size: int, depth: int) -> Tree:
        """Returns the best tree of this size and depth. It has at least one draft."""
        parents: list[int] = []
        pending = [(-1, size, min(depth, len(self._shares)))]
        for node, left, levels in pending:
            for shares in self._shares[levels - 1] if levels else ():
                if not (share := int(shares[left])):
                    break
                pending.append((len(parents), share - 1, levels - 1))
                parents.append(node)
                left -= share
        return Tree(tuple(parents) or (-1,))


def _checked_acceptance(acceptance: Sequence[float]) -> list[float]:
    """Returns the probabilities as floats, or raises ValueError if they are not valid."""
    if not is_list(acceptance := plain(acceptance)) or not acceptance:
        raise ValueError(f"acceptance must list a chance for each child, not {acceptance!r:.60}")
    chances = [real("each acceptance", chance, maximum=1) for chance in acceptance]
    if sum(chances) > 1.01:
        raise ValueError(
            f"acceptance sums to {sum(chances):.3g}, and only one child can be the accepted one"
        )
    return chances
