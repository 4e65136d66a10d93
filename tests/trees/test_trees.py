"""Trees' shapes, their planner, and what they draft."""

import itertools

import jax
import numpy as np
import pytest

import specjax as sj
from specjax import round as stages
from specjax.trees import Dynamic, Tree, expected_tokens, fastest, measure, plan
from tests.support.checkpoints import FAMILIES
from tests.support.one_round import TOY_A, constant
from tests.support.plug_ins import Penalty

PAPER = [0.7732, 0.1039, 0.0402, 0.0206, 0.0128, 0.0081, 0.0064, 0.0043]
COUNTS = "423 72 38 15 13 10 3 2 8 3 5 3 4 2 1 2 1 2 0 2 2 2 0 1 0 1 0 0 0 1 1 1"
REPOSITORY = np.array(COUNTS.split(), int) / 667


def test_a_tree_is_laid_out_breadth_first():
    assert expected_tokens([2, 1], [0.5, 0.25]) == 1 + 0.75 + 0.375
    assert Tree.of([2, 2]).parents == (-1, -1, 0, 0, 1, 1)
    assert Tree([-1, 0, 1, -1, 3, 0]) == Tree((-1, -1, 0, 0, 1, 2))
    assert Tree.of([3, 2, 1]).extent(None) == sj.Extent(3, 15, True)
    assert Tree.of([3, 2, 1]).extent(2) == sj.Extent(2, 9, True)


@pytest.mark.parametrize(
    ("acceptance", "expected"),
    [
        (PAPER, [3.8459, 4.5376, 5.2199, 5.9166, 6.6066, 7.2887]),
        (REPOSITORY, [2.7322, 3.1303, 3.5007, 3.8554, 4.2021, 4.5456]),
    ],
)
def test_the_planner_gives_sequoias_values(acceptance, expected):
    trees = [plan(acceptance, 2**power - 1) for power in range(3, 9)]
    assert [len(tree.parents) + 1 for tree in trees] == [8, 16, 32, 64, 128, 256]
    assert [round(expected_tokens(tree, acceptance), 4) for tree in trees] == expected


@pytest.mark.parametrize("seed", range(5))
def test_no_tree_beats_the_planned_one(seed):
    rng = np.random.default_rng(seed)
    acceptance, costs = rng.dirichlet(np.ones(4))[:3], {n: 1 + 0.1 * n for n in range(1, 6)}
    every = [
        Tree(parents)
        for n in costs
        for parents in itertools.product(*(range(-1, i) for i in range(n)))
    ]
    for size, depth in itertools.product(costs, (1, 2, 5)):
        fitting = (t for t in every if len(t.parents) <= size and max(t.depths) <= depth)
        tree = plan(acceptance, size, depth=depth)
        assert len(tree.parents) <= size and max(tree.depths) <= depth
        best = max(expected_tokens(t, acceptance) for t in fitting)
        assert expected_tokens(tree, acceptance) == pytest.approx(best)

    def speed(tree):
        return expected_tokens(tree, acceptance) / (costs[len(tree.parents)] + max(tree.depths) / 9)

    assert speed(fastest(acceptance, costs, 1 / 9)) == pytest.approx(max(map(speed, every)))


@pytest.mark.thorough
def test_measured_acceptance_predicts_a_planned_trees_yield():
    target, draft = map(constant, TOY_A)

    def run(tree):
        options = {"temperature": 1.0, "max_new_tokens": 30, "n": 512, "batch_size": 512}
        return sj.generate(target, [0], draft=draft, tree=tree, **options)

    acceptance = measure(run([3]))
    assert acceptance == pytest.approx([0.7, 0.275, 0.025], abs=0.015)
    tree = plan(acceptance, 4)
    yields = [round_.committed for result in run(tree) for round_ in result.trace[:6]]
    assert np.mean(yields) == pytest.approx(expected_tokens(tree, acceptance), abs=0.05)


class Comb(sj.Drafter):
    """Two children of the frontier, and then a chain that heeds no limit."""

    def extent(self, k):
        return sj.Extent(k, 5)

    def propose(self, state, context, stream):
        parents = np.array([[-1, -1, 1, 2, 3]])
        return sj.Draft(0 * parents, np.array([5]), parents=parents), state


def test_a_users_tree_is_held_to_its_depth_and_not_cut_further():
    decoder = sj.Decoder(constant([1.0]), draft=Comb(), k=2)
    _, draft = jax.jit(stages.propose)(decoder, sj.init(decoder, [0], jax.random.key(0)))
    assert draft.count.tolist() == [3]


def paths(draft):
    found = []
    for token, parent in zip(draft.tokens[0].tolist(), draft.parents[0].tolist(), strict=True):
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return found[: draft.count[0]]


@pytest.mark.parametrize("floor", [0.0, 0.12])
def test_a_dynamic_tree_holds_the_likeliest_paths(table, floor):
    rows = np.random.default_rng(3).dirichlet(np.full(5, 0.5), size=5)
    model, shape = table(rows), Dynamic(7, depth=3, width=7, floor=floor)
    decoder = sj.Decoder(model, draft=model, tree=shape)
    _, draft = jax.jit(stages.propose)(decoder, sj.init(decoder, [2], jax.random.key(0)))

    def chance(path):
        return np.prod([rows[a, b] for a, b in itertools.pairwise((2, *path))])

    every = [path for n in (1, 2, 3) for path in itertools.product(range(5), repeat=n)]
    best = sorted(every, key=chance, reverse=True)[:7]
    assert paths(draft) == [path for path in best if chance(path) >= floor]
    assert (draft.count[0] < 7) == (floor > 0)


@pytest.mark.thorough
@pytest.mark.long(keep=2)
@pytest.mark.parametrize("family", ["llama", *FAMILIES])
def test_greedy_trees_give_plain_tokens_with_batches_processors_and_stops(tiny, family):
    target, draft = tiny(family), tiny(family, noise=0.05)
    prompts = ["one", "a longer one", "x"]
    options = {"processors": [Penalty()], "max_new_tokens": [30, 7, 30], "chat": False}
    plain = [r.tokens for r in sj.generate(target, prompts, **options)]
    options["stop_token_ids"] = [None, None, [plain[2][9]]]
    plain[2] = plain[2][: plain[2].index(plain[2][9]) + 1]
    results = sj.generate(target, prompts, draft=draft, tree=[3, 2, 1], batch_size=2, **options)
    assert [r.tokens for r in results] == plain

    # With itself as the draft, the first child is always right, at every node's own history.
    (own, *_) = sj.generate(target, prompts, draft=target, tree=[3, 2, 1], batch_size=2, **options)
    assert own.stats.acceptance_by_position == [1, 1, 1] and own.stats.rounds == 8
    verdicts = [(d.parent, d.verdict) for d in own.trace[0].drafts if d.verdict != "discarded"]
    assert verdicts == [(None, "accepted"), (0, "accepted"), (3, "accepted")]
    assert "[~" not in str(own.trace).partition("\n")[2]
