"""Sequoia's planner (Chen et al., 2024): the tree that yields the most tokens a round.

It assumes that a node's b-th child is the accepted one with a probability that depends on b alone.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from specjax.support.validation import MAX_K, integer, is_list, plain, real
from specjax.trees.fixed import Tree

if TYPE_CHECKING:
    from specjax.generation.results import Result


def measure(results: "Result | Iterable[Result]") -> list[float]:
    """For each rank b, how often the b-th child was accepted, of the nodes reached that had one.

    The results should come from a wide tree, such as `tree=[8]`, at the temperature to plan for.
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
    return [share / max(1, sum(shares)) for share in shares]  # ranks may differ in their nodes


def expected_tokens(tree: Tree | Sequence[int], acceptance: Sequence[float]) -> float:
    """Tokens per round: the sum, over the frontier and all drafts, of the chance to reach each."""
    tree = tree if isinstance(tree, Tree) else Tree.of(tree)
    chances, reach = _checked(acceptance), {-1: 1.0}
    for index, parent in enumerate(tree.parents):
        rank = tree.parents[:index].count(parent)
        reach[index] = reach[parent] * (chances[rank] if rank < len(chances) else 0)
    return float(sum(reach.values()))


def plan(acceptance: Sequence[float], size: int, *, depth: int | None = None) -> Tree:
    """The best tree of up to `size` drafts and `depth` levels. The paper's n is `size + 1`."""
    size = integer("size", size, minimum=1, maximum=MAX_K)
    depth = size if depth is None else min(size, integer("depth", depth, minimum=1))
    return _Plans(_checked(acceptance), size, depth).tree(size, depth)


def fastest(
    acceptance: Sequence[float], verify_costs: Mapping[int, float], draft_cost: float
) -> Tree:
    """The tree with the most tokens for its cost, among those of the sizes in `verify_costs`.

    That maps a number of drafts to what verifying them costs. `draft_cost` is for one level, in the
    same unit.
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
    plans = _Plans(_checked(acceptance), max(costs), max(costs))
    options = [(size, depth) for size in sorted(costs) for depth in range(1, size + 1)]
    return plans.tree(*max(options, key=lambda o: plans.value(*o) / (costs[o[0]] + o[1] * step)))


class _Plans:
    """The dynamic programme, for all sizes and depths up to the given ones."""

    def __init__(self, chances: Sequence[float], size: int, depth: int) -> None:
        sizes = np.arange(size + 1)
        rest = sizes[:, None] - sizes[None, :]  # what n drafts leave, once a child's subtree has m
        self._values: list[Float[np.ndarray, " sizes"]] = [np.ones(size + 1)]
        self._shares: list[list[Int[np.ndarray, " sizes"]]] = []
        for _ in range(depth):
            later = np.zeros(size + 1)  # the best yield of the younger children
            shares: list[Int[np.ndarray, " sizes"]] = []
            for chance in reversed(chances[:size]):
                options = chance * np.roll(self._values[-1], 1)[None, :] + later[rest]
                options[rest < 0], options[:, 0] = -np.inf, 0  # no child here, so no younger one
                later = options.max(axis=1)
                shares.insert(0, options.argmax(axis=1))
            self._values.append(1 + later)
            self._shares.append(shares)
            if np.array_equal(self._values[-1], self._values[-2]):
                break

    def value(self, size: int, depth: int) -> float:
        return float(self._values[min(depth, len(self._shares))][size])

    def tree(self, size: int, depth: int) -> Tree:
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


def _checked(acceptance: Sequence[float]) -> list[float]:
    if not is_list(acceptance := plain(acceptance)) or not acceptance:
        raise ValueError(f"acceptance must list a chance for each child, not {acceptance!r:.60}")
    chances = [real("each acceptance", chance, maximum=1) for chance in acceptance]
    if sum(chances) > 1.01:
        raise ValueError(
            f"acceptance sums to {sum(chances):.3g}, and only one child can be the accepted one"
        )
    return chances
