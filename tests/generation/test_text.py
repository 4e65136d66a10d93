"""Stop strings, streaming and logprobs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import specjax as sj
from specjax.checker.toy import Toy
from specjax_models import prefill
from specjax_models.devices.backends import choose
from specjax_models.text.sources import from_definition
from tests import golden
from tests.support.checkpoints import byte_tokenizer
from tests.support.plug_ins import Penalty
from tests.support.small_vocabulary import CARD, EOS, FACE, PAD, PIECES

LONGEST = 12


class Script(Toy):
    """Says row i of its table at position i, whatever came before."""

    def extend(self, cache, block):
        return (cache.length[:, None] + block.depth)[..., None].astype(float), super().extend(
            cache, block
        )[1]

    def logits(self, features, live):
        return jnp.asarray(self.table)[features[..., 0].astype(int)]


def script(tokens):
    return Script(
        9 * np.eye(len(PIECES))[[*tokens, *[0] * (32 - len(tokens))]], CARD, choose("xla")
    )


def ids(pieces):
    return [PIECES.index(piece) for piece in pieces.split()]


def run(tokens, drafts=None, prompt=0, **options):
    """The pieces and the result, after checking that `generate` agrees."""
    usual = {"draft": script(drafts or tokens), "k": 8, "max_new_tokens": len(tokens)}
    usual |= {"stop_token_ids": [EOS], "processors": [Penalty(0.0)]}
    stream = sj.stream(script(tokens), [prompt], **usual | options)
    pieces = list(stream)
    assert [stream.result] == sj.generate(script(tokens), [prompt], **usual | options)
    assert "".join(pieces) == stream.result.text and all(pieces)
    return pieces, stream.result


@pytest.mark.parametrize(
    ("pieces", "stop", "text", "count"),
    [
        ("a b END a b y z a", "END", "ab", 3),
        ("a E N D b", "END", "a", 4),
        ("a E <pad> N D b", "END", "a", 5),
        ("a EN y z", "END", "aENyz", 4),
        ("a b END", ["ND", "bE"], "a", 3),
        ("a EN", "END", "aEN", 2),
        ("a <pad> b", "<pad>", "a", 2),
        ("y \N{LOWER ONE EIGHTH BLOCK}ab z", " a", "y", 2),
        ("\N{LOWER ONE EIGHTH BLOCK}ab z", " a", "", 1),
        ("\N{LOWER ONE EIGHTH BLOCK}ab z", "y", " abz", 2),
        ("b z", "ab", "bz", 2),  # the prompt is "a"
    ],
)
def test_stop_strings(pieces, stop, text, count):
    _, result = run(ids(pieces), stop=stop, logprobs=True)
    assert (result.text, result.tokens) == (text, ids(pieces)[:count])
    assert len(result.logprobs) == result.stats.proposed == result.stats.new_tokens == count


@pytest.mark.parametrize(
    ("pieces", "options", "reason"),
    [
        ("a <pad> b", {"stop": ["<pad>", "b"]}, "<pad>"),
        ("a </s> b", {"stop": "</s>"}, EOS),
        ("a b y", {"stop": "z", "stop_token_ids": [1]}, 1),
    ],
)
def test_a_token_that_stops_is_named_as_it_was_given(pieces, options, reason):
    assert run(ids(pieces), **options)[1].stop_reason == reason


CHUNKS = [[token] for token in range(10)] + [[10, 11, 12, 13], [PAD]]


@pytest.mark.thorough
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    chunks=st.lists(st.sampled_from(CHUNKS), min_size=1, max_size=LONGEST),
    eos_at=st.integers(0, 2 * LONGEST),
    wrong=st.sets(st.integers(0, LONGEST)),
    stops=st.lists(st.text(f"abEND {FACE}", min_size=1, max_size=3), min_size=1, max_size=4),
    budget=st.integers(1, LONGEST),
    prompt=st.sampled_from([0, PAD]),  # text that the output goes on from, or none
)
def test_any_rounds_give_what_token_by_token_decoding_would(
    chunks, eos_at, wrong, stops, budget, prompt
):
    tokens = [token for chunk in [*chunks[:eos_at], [EOS], *chunks[eos_at:]] for token in chunk]
    tokens = tokens[:budget]
    drafts = [(token + (i in wrong)) % len(PIECES) for i, token in enumerate(tokens)]
    pieces, result = run(tokens, drafts, prompt, stop=stops)

    for count in range(1, len(tokens) + 1):
        whole = tokens[:count]
        while whole and whole[-1] in (10, 11, 12):  # half a character
            whole = whole[:-1]
        text = CARD.tokenizer.decode([prompt, *whole])[len(CARD.tokenizer.decode([prompt])) :]
        found = [text.index(stop) for stop in stops if stop in text]
        if stopped := bool(found) or tokens[count - 1] == EOS:
            break
    if found:
        assert result.stop_reason in stops and text.index(result.stop_reason) == min(found)
    else:
        assert result.stop_reason == (EOS if stopped else None)
    text = text[: min(found)] if found else text + "\ufffd" * (len(whole) < count)
    assert (result.tokens, result.text) == (tokens[:count], text)
    assert result.finish_reason == ("stop" if stopped else "length")
    assert "\ufffd" not in "".join(pieces[:-1])


@pytest.mark.thorough
def test_nothing_after_a_stop_string_reaches_the_state():
    model, options = script(ids("a E N D b y z")), {"stop": "END", "max_new_tokens": 9}
    decoder = sj.Decoder(model, draft=model, k=8, processors=[Penalty(0.0)])
    state, info = sj.step(decoder, sj.init(decoder, [0], jax.random.key(0), **options))
    assert (state.length[0], state.cache.length[0], state.tokens[0, 5:].any()) == (5, 4, False)
    assert state.counters[0, 1:].tolist() == [4, 0] and state.processors[0].sum() == 4
    assert (info.proposed[0], info.accepted[0]) == (4, 4)


def test_a_stream_is_lazy_and_holds_back_what_is_not_sure():
    tokens = ids("a EN y <0xF0> <0x9F> <0x99> <0x82> z")
    pieces, _ = run(tokens, [EOS] * 8, stop="END")
    assert pieces == ["a", "ENy", FACE, "z"]
    stream = sj.stream(script(tokens), [0], max_new_tokens=8)
    assert (next(stream), stream.result) == ("a", None)
    with pytest.raises(ValueError, match="one prompt, not 2"):
        sj.stream(script(tokens), [[0], [1]])


@given(st.lists(st.integers(0, 257), max_size=12))
@settings(deadline=None, derandomize=True, database=None)
def test_byte_level_spellings_join_to_the_decoded_text(tokens):
    tokenizer = from_definition(byte_tokenizer())
    assert b"".join(map(tokenizer.spell, tokens)).decode(errors="replace") == tokenizer.decode(
        tokens
    )


@pytest.mark.thorough
def test_logprobs_equal_teacher_forcing_for_every_kind_of_token(tiny):
    prompt, options = golden.read("tiny")["prompts"][1], {"temperature": 0.8, "top_k": 30}
    (result,) = sj.generate(
        tiny(),
        prompt,
        draft=tiny(noise=0.1),
        k=2,
        max_new_tokens=40,
        frequency_penalty=0.5,
        logprobs=True,
        **options,
    )
    assert {r.terminal.kind for r in result.trace if r.terminal} == {"correction", "bonus"}

    @jax.jit
    def forced(model, text):
        block = sj.Block.chain(text, jnp.array([text.shape[1]]))
        features, _ = model.extend(prefill(model, text, jnp.zeros(1, "int32")), block)
        return model.logits(features, block.live)[0]

    raw = np.float64(forced(tiny(), jnp.array([prompt + result.tokens])))[len(prompt) - 1 : -1]
    hot = np.eye(258)[result.tokens]
    drawn = (raw - 0.5 * (hot.cumsum(axis=0) - hot)) / 0.8
    drawn[drawn < np.sort(drawn)[:, -30, None]] = -np.inf
    for found, logits in (result.logprobs, raw), (result.sampling_logprobs, drawn):
        assert_allclose(found, log_softmax(logits, axis=1)[hot > 0], atol=1e-4)
