"""Each learned drafter drafts what it is trained to, whatever the round does to its cache."""

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.drafters import KINDS
from tests.support.learned import drafted_logits, shaken

PROMPT = list(range(3, 70))  # longer than a chunk of prefill
WIDTH = 96


@jax.jit
def guesses(drafter, target, tokens):
    states = sj.training.annotate(drafter, target, tokens).states
    found = drafter.guesses(target, tokens, states, None)
    return [(g.positions, jax.nn.log_softmax(drafter.widened(g.logits[0], 258))) for g in found]


def cases():
    for kind in KINDS:
        slow = pytest.mark.thorough
        chain = {"k": 3, "layout": "retained_frontier"}
        yield pytest.param(kind, None, chain, marks=() if kind == "specdec" else slow, id=kind)
        yield pytest.param(
            kind, range(0, 258, 2), {"tree": [1, 1, 1]}, marks=slow, id=f"{kind}-tree"
        )


@pytest.mark.long(keep=4)
@pytest.mark.parametrize(("kind", "vocabulary", "options"), list(cases()))
def test_drafting_gives_the_logits_of_training(tiny, kind, vocabulary, options):
    target = tiny()
    drafter = shaken(KINDS[kind].create(target, depth=3, vocabulary=vocabulary))
    lengths = []
    for text, paths, found in drafted_logits(target, drafter, PROMPT, rounds=5, **options):
        assert len(paths) == 3
        for path, logits in zip(paths, found, strict=True):
            tokens = np.array([[*text, *path] + [0] * (WIDTH - len(text) - len(path))])
            positions, expected = guesses(drafter, target, tokens)[len(path)]
            (at,) = np.flatnonzero(positions == len(text) + len(path) - 1)
            np.testing.assert_allclose(logits, expected[at], atol=2e-3)
        lengths.append(len(text))
    assert len(set(np.diff(lengths))) > 1


@pytest.mark.parametrize("kind", ["eagle3", pytest.param("medusa", marks=pytest.mark.thorough)])
def test_a_tree_that_moves_its_nodes_keeps_the_likeliest_paths(tiny, kind):
    target, tree = tiny(), sj.trees.Dynamic(9, depth=3, width=9)
    drafter = KINDS[kind].create(target, depth=3, vocabulary=[7, 8, 9])
    drafter = shaken(drafter)
    decoder = sj.Decoder(target, draft=drafter, tree=tree)
    state = sj.init(decoder, [PROMPT], jax.random.key(0))
    draft = jax.jit(sj.round.propose)(decoder, state)[1]
    found = {tuple(draft.tokens[0][seen].tolist()) for seen in draft.ancestry[0, 1:, 1:]}

    scores = {(): 0.0}
    for depth in range(3):
        for path in [path for path in scores if len(path) == depth]:
            tokens = np.array([[*PROMPT, *path] + [0] * (WIDTH - len(PROMPT) - depth)])
            positions, logits = guesses(drafter, target, tokens)[depth]
            (at,) = np.flatnonzero(positions == len(PROMPT) + depth - 1)
            scores |= {(*path, t): scores[path] + float(logits[at, t]) for t in (7, 8, 9)}
    assert found == set(sorted(scores, key=scores.get)[-10:-1])
    assert max(map(len, found)) == 3


def test_heads_and_masks_draft_no_deeper_than_they_were_made_for(tiny):
    def extent(kind, **options):
        return sj.Decoder(tiny(), draft=KINDS[kind].create(tiny(), depth=2), **options).extent

    assert [extent("medusa", k=k).depth for k in (None, 1, 9)] == [2, 1, 2]
    assert extent("dflash", tree=[2, 2, 2]) == sj.Extent(2, 6)
    assert [extent("eagle", k=k).depth for k in (None, 9)] == [8, 9]


def test_a_head_of_its_own_starts_as_the_targets(tiny):
    ids = [200, 3, 50]
    head = KINDS["medusa"].create(tiny(), vocabulary=ids).params["head.weight"]
    np.testing.assert_allclose(head[3], tiny().embed(np.array(ids)), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("eagle", {"reads": [1]}, "reads does not apply to eagle"),
        ("mtp", {"layers": 2}, "layers does not apply"),
        ("eagle3", {"reads": [2]}, "each layer in reads must be an integer from -1 to 1"),
        ("medusa", {"depth": 0}, "depth must be"),
        ("dflash", {"vocabulary": [1, 1]}, "different token ids"),
        ("dflash", {"vocabulary": []}, "different token ids"),
        ("specdec", {"vocabulary": [258]}, "not from 0 to 257"),
    ],
)
def test_bad_options_are_named(tiny, kind, options, message):
    with pytest.raises(ValueError, match=message):
        KINDS[kind].create(tiny(), **options)


def test_it_serves_other_weights_and_refuses_other_shapes_and_tokens(tiny):
    drafter = KINDS["eagle3"].create(tiny())
    assert sj.Decoder(tiny(seed=1), draft=drafter, k=4).k == 4
    with pytest.raises(ValueError, match="width of 36, and the target's is 21"):
        sj.Decoder(tiny("gpt2"), draft=drafter)
    with pytest.raises(ValueError, match="encoder-decoder"):
        sj.Decoder(tiny("t5"), draft=drafter)
    other = jax.tree.map(lambda leaf: leaf, tiny())
    bytes_alone = sj.training.language_model().card.tokenizer
    other.card = type(other.card)(**vars(other.card) | {"tokenizer": bytes_alone})
    with pytest.raises(ValueError, match="token mapping"):
        sj.Decoder(other, draft=drafter)
