"""What each drafter proposes, against its rule written out in plain Python."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax import round as stages
from specjax.drafters import Bigram, Lookahead, Lookup, Suffix, Unigram
from specjax_models.devices import forking
from tests.support.checkpoints import counting, llama, random_tensors, write
from tests.support.one_round import constant

TOY = constant([0.25] * 4)
_propose = jax.jit(stages.propose)


def draft_after(texts, drafter, target=TOY, **options):
    decoder = sj.Decoder(target, draft=drafter, k=5)
    return _propose(decoder, sj.init(decoder, texts, jax.random.key(0), **options))[1]


def proposals(*arguments):
    draft = draft_after(*arguments)
    return [row[:n] for row, n in zip(draft.tokens.tolist(), draft.count.tolist(), strict=True)]


def random_texts(seed, count, longest):
    rng = np.random.default_rng(seed)
    return [rng.integers(4, size=rng.integers(1, longest + 1)).tolist() for _ in range(count)]


@pytest.mark.parametrize(("longest", "shortest"), [(3, 1), (1, 1), (4, 2)])
def test_lookup_copies_from_the_earliest_of_the_longest_matches(longest, shortest):
    def expected(text):
        for n in range(longest, shortest - 1, -1):
            for start in range(len(text) - n):
                if text[start : start + n] == text[-n:]:
                    return text[start + n :][:5]
        return []

    texts = random_texts(0, 200, 20)
    assert proposals(texts, Lookup(longest, shortest)) == list(map(expected, texts))


def best_votes(text, corpus, factor, floor):
    """The highest total score, and all the drafts that reach it, however ties fall."""

    def grow(voters, score, room):
        voters = [rest for rest in voters if rest]
        votes = collections.Counter(rest[0] for rest in voters)
        most = max(votes.values(), default=0)
        if not (room and most and (score := score * most / len(voters)) >= floor):
            return [(0, ())]
        return [
            (score + total, (token, *later))
            for token in votes
            if votes[token] == most
            for total, later in grow([v[1:] for v in voters if v[0] == token], score, room - 1)
        ]

    by_length = []
    for m in range(1, len(text) + 1):
        found = [
            t[i:] for t in (text, *corpus) for i in range(m, len(t)) if t[i - m : i] == text[-m:]
        ]
        by_length.append(grow(found, 1.0, min(5, int(factor * m))))
    assured = max(min(total for total, _ in options) for options in by_length)
    return {draft for options in by_length for total, draft in options if total > assured - 1e-6}


@pytest.mark.parametrize("seed", range(3))
def test_the_suffix_drafter_follows_the_votes(seed):
    texts, corpus = random_texts(seed, 200, 20), random_texts(seed + 9, 4, 12)
    drafter = Suffix(capacity=100, factor=2.0, floor=0.21).extend(corpus[:2]).extend(corpus[2:])
    found = proposals(texts, drafter)
    for text, draft in zip(texts, found, strict=True):
        assert tuple(draft) in best_votes(text, corpus, 2.0, 0.21)
    assert max(map(len, found)) == 5


def test_the_suffix_drafter_finds_one_match_in_a_large_corpus():
    corpus = np.random.default_rng(0).integers(4, size=(40, 1000)).tolist()
    places = [(text, end) for text in corpus for end in (20, 500, 995)]
    found = proposals([text[end - 20 : end] for text, end in places], Suffix().extend(corpus))
    assert found == [text[end : end + 5] for text, end in places]


def test_a_corpus_grows_without_compiling_and_forgets_the_oldest(tiny, compilations):
    def run(drafter):
        return sj.generate(tiny(), "hi", draft=drafter, k=4, max_new_tokens=30)[0]

    first = run(empty := Suffix(capacity=64))
    with compilations() as events:
        grown = empty.extend([first])
        again = run(grown)
        forgotten = run(grown.extend("x" * 63, tiny()))
    assert events == [] and (empty.size, grown.size) == (0, 31)
    assert again.tokens == first.tokens and again.stats.rounds <= 10 < first.stats.rounds
    assert forgotten.stats.rounds == first.stats.rounds


def test_a_corpus_is_refused_in_a_forked_process(monkeypatch):
    """Building the tables would hang there, since a fork loses JAX's threads."""
    suffix = Suffix(capacity=8)
    monkeypatch.setattr(forking, "_lost_threads", True)
    for build in suffix.extend, Unigram.fit, Bigram.fit:
        with pytest.raises(RuntimeError, match='"spawn"'):
            build([0, 1], TOY)


def test_tables_hold_the_counts_of_their_corpus():
    corpus = [[0, 1, 0, 1, 0, 2], [3], [0, 1, 0, 0, 0, 0]]
    unigram = np.array([8, 3, 1, 1, 0]) / 13

    def first_q(drafter):
        draft = draft_after([[0], [1], [2], [3]], drafter, temperature=1.0)
        return np.asarray(jax.nn.softmax(draft.logits[:, 0]))

    assert first_q(Unigram.fit(corpus, TOY)) == pytest.approx(np.array([unigram] * 4))
    expected = np.array([[0.5, 0.5, 0, 0, 0], [1, 0, 0, 0, 0], unigram, unigram])
    assert first_q(Bigram.fit(corpus, TOY, keep=2)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "layout", ["replay_frontier", pytest.param("retained_frontier", marks=pytest.mark.thorough)]
)
def test_early_exit_drafts_as_the_model_cut_short_does(tiny, tmp_path, layout):
    tensors = {k: v for k, v in random_tensors(llama()).items() if ".layers.1." not in k}
    short = sj.load(write(tmp_path, llama(num_hidden_layers=1), tensors))
    options = {"temperature": 0.5, "max_new_tokens": 20, "layout": layout, "chat": False}
    ours, theirs = (
        sj.generate(tiny(), "hi", draft=d, k=4, **options)[0] for d in ("early-exit:1", short)
    )
    drafts = [[d.token for round_ in r.trace for d in round_.drafts] for r in (ours, theirs)]
    assert drafts[0] == drafts[1] and ours.tokens == theirs.tokens
    assert ours.drafter == "early-exit:1"

    decoder = sj.Decoder(tiny(), draft="early-exit:1", k=4)
    state = jax.eval_shape(lambda key: sj.init(decoder, "hi", key), jax.random.key(0))
    assert jax.tree.leaves((decoder.drafter, state.drafter)) == []


@pytest.mark.parametrize("shape", [(3, 4, 2), pytest.param((1, 2, 1), marks=pytest.mark.thorough)])
def test_lookahead_pools_the_n_grams_of_jacobi_iteration(shape):
    window, ngram, guesses = shape
    target = TOY.replace(table=np.random.default_rng(0).normal(size=(64, 5)) - [0, 0, 0, 9, 9])
    decoder = sj.Decoder(target, draft=Lookahead(*shape))
    state = sj.init(decoder, text := [0, 1, 2, 2], jax.random.key(0), max_new_tokens=24)
    cells, pool, accepted = state.drafter.cells[0].tolist(), [], 0
    while state.remaining[0] >= ngram:
        cells[0][0] = text[-1]
        chosen = [gram[1:] for gram in pool if gram[0] == text[-1]][:guesses]
        prefixes = {gram[:n] for gram in chosen for n in range(1, ngram)}
        seen = [text + cells[0][1 : j + 1] + [row[j] for row in cells[1:]] for j in range(window)]
        cells.append([int(target.after(each).argmax()) for each in seen])
        new = list(zip(*cells, strict=True))
        pool, cells = new + [gram for gram in pool if gram not in new], cells[1:]

        state, info = sj.step(decoder, state)
        published = tuple(info.tokens[0, : info.count[0]].tolist())
        assert (info.proposed[0], info.probes[0]) == (len(prefixes), (ngram - 1) * window - 1)
        assert published not in prefixes and published[:-1] in {(), *prefixes}
        assert state.drafter.cells[0].tolist() == cells
        text, accepted = text + list(published), accepted + len(published) - 1
    assert accepted > 0


def test_the_first_drafter_with_a_proposal_wins_and_the_next_catches_up(table):
    model = table(counting(8), max_position_embeddings=64)
    prompts = [[0, 1, 2, 3, 4, 5, 0], [0]]
    decoder = sj.Decoder(model, draft=[Lookup(2, 2), model], k=2)
    state, read = sj.init(decoder, prompts, jax.random.key(0), max_new_tokens=50), []
    for _ in range(4):
        state, _ = sj.step(decoder, state)
        read.append(state.drafter[1].length.tolist())
    # The model reads only in the rounds in which lookup finds nothing.
    assert read == [[8, 2], [8, 5], [14, 8], [14, 8]]
    assert state.output()[0] == [1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4]


class SometimesSilent(sj.Drafter):
    def propose(self, state, context, stream):
        speaks = stream.bernoulli(jnp.full((len(context.length), 1), 0.5))[:, 0]
        return sj.Draft(jnp.zeros((len(speaks), context.k), "int32"), speaks * context.limit), state


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("between", [[], ["lookup"]], ids=str)
def test_a_drafter_that_passes_by_chance_does_not_bias_the_next(between):
    options = {"k": 2, "vocab_size": 3, "samples": 4000, "layout": "replay_frontier"}
    assert sj.check(lambda model: [SometimesSilent(), *between, model], strict=True, **options)
