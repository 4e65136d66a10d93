"""Drafts from a model with another tokenizer, and what is caught before they are verified."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax as sj
from specjax.drafters.retokenize import UNMAPPED, Bridge, Fault
from specjax_models import Card
from specjax_models.text.sources import from_definition
from tests.support.checkpoints import BOS, EOS, byte_tokenizer, llama, random_tensors, write

AB = 258


def card(definition, eos_ids=(EOS,)):
    tokenizer = from_definition(definition)
    return Card("card", max(tokenizer.pieces) + 1, 100, eos_ids, tokenizer)


def merging():
    definition = byte_tokenizer()
    definition["model"]["vocab"] |= {"<s>": BOS, "</s>": EOS, "ab": AB}
    definition["model"]["merges"] = [["a", "b"]]
    return definition


def renamed():
    """Its special tokens have other names."""
    definition = byte_tokenizer() | {"post_processor": None}
    for token in definition["added_tokens"]:
        token["content"] = token["content"].upper()
    return definition


def without_x():
    definition = byte_tokenizer()
    definition["model"]["vocab"]["unused"] = definition["model"]["vocab"].pop("x")
    return definition


BYTES, MERGING, RENAMED, NO_X = map(card, (byte_tokenizer(), merging(), renamed(), without_x()))
LOWER = card(byte_tokenizer() | {"normalizer": {"type": "Lowercase"}})


def ids(text):
    return tuple(text.encode())


def test_ids_correspond_by_their_bytes_their_names_or_as_the_end():
    assert Bridge(BYTES, MERGING).forward.tolist() == [*range(258), UNMAPPED]
    assert Bridge(BYTES, RENAMED).forward[[BOS, EOS]].tolist() == [UNMAPPED, EOS]
    assert Bridge(MERGING, BYTES).backward[AB] == UNMAPPED


@pytest.mark.parametrize(
    ("draft", "text", "expected"),
    [
        (MERGING, (BOS, *ids("cab")), ((BOS, 99, AB), Fault.NONE)),
        (MERGING, ids("é")[:1], ((BOS, 0xC3), Fault.NONE)),
        (RENAMED, (BOS, *ids("a")), (ids("a"), Fault.NONE)),
        (RENAMED, (*ids("a"), BOS), (ids("a"), Fault.UNMAPPED_SPECIAL)),
        (LOWER, ids("aB"), ((BOS, *ids("ab")), Fault.NORMALISED)),
        (LOWER, ids("B" + "a" * 16), ((BOS, *ids("b" + "a" * 16)), Fault.NONE)),
        (NO_X, ids("axb"), ((BOS, *ids("ab")), Fault.LOSSY)),
        (BYTES, (0xFF, 97), ((BOS, *ids("\N{REPLACEMENT CHARACTER}a")), Fault.LOSSY)),
    ],
)
def test_the_text_reaches_the_draft_or_its_fault_is_named(draft, text, expected):
    assert Bridge(BYTES, draft).to_draft(text) == expected


@pytest.mark.parametrize(
    ("target", "recent", "drafts", "expected"),
    [
        (MERGING, ids("c"), ids("abc"), ((AB, 99), Fault.NONE)),
        (MERGING, ids("ca"), ids("bc"), ((), Fault.STALE_WINDOW)),
        (MERGING, (97, BOS), ids("bc"), (ids("bc"), Fault.NONE)),
        (BYTES, ids("é")[:1], ids("éaé")[1:4], (ids("éa")[1:], Fault.NONE)),
        (BYTES, ids("a"), (98, 0xFF, 99), (ids("b"), Fault.LOSSY)),
        (NO_X, ids("a"), ids("bxc"), ((), Fault.LOSSY)),
        (LOWER, ids("a"), ids("bC"), ((), Fault.NORMALISED)),
        (BYTES, ids("a"), (98, EOS, 99), ((98, EOS), Fault.NONE)),
        (BYTES, ids("a"), (98, BOS, 99), (ids("b"), Fault.UNMAPPED_SPECIAL)),
    ],
)
def test_a_draft_reaches_the_target_or_its_fault_is_named(target, recent, drafts, expected):
    assert Bridge(target, RENAMED).to_target(recent, drafts) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab é\N{SLIGHTLY SMILING FACE}", min_size=2), st.data())
def test_whatever_is_proposed_spells_the_drafts_own_bytes(text, data):
    cut = data.draw(st.integers(1, len(ids(text)) - 1))
    tokens, fault = Bridge(MERGING, BYTES).to_target(ids(text)[:cut][-10:], ids(text)[cut:])
    merges = text.encode()[cut - 1 : cut + 1] == b"ab"
    assert fault == (Fault.STALE_WINDOW if merges else Fault.NONE)
    assert b"".join(map(MERGING.tokenizer.spell, tokens)) == text.encode()[cut:] * (not merges)


ASCII = {"logit_bias": dict.fromkeys(range(128, 258), -100.0), "max_new_tokens": 40, "chat": False}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One model twice, which says ASCII alone. As the draft, it has its ids in another order."""
    config = llama(tie_word_embeddings=False)
    tensors, definition = random_tensors(config), byte_tokenizer()
    tensors["lm_head.weight"][128:] = 0
    tensors["lm_head.weight"] *= 4
    target = sj.load(write(tmp_path_factory.mktemp("target"), config, tensors))
    order = np.array([*range(255, -1, -1), BOS, EOS])
    tensors |= {
        name: tensors[name][order] for name in ("lm_head.weight", "model.embed_tokens.weight")
    }
    definition["model"]["vocab"] = {p: 255 - i for p, i in definition["model"]["vocab"].items()}
    return target, sj.load(
        write(tmp_path_factory.mktemp("draft"), config, tensors, tokenizer=definition)
    )


def test_each_row_gets_its_method_and_a_faithful_copy_is_always_accepted(pair):
    target, draft = pair
    prompts = ["hi", "hi there", [BOS, 0xFF]]
    results = sj.generate(target, prompts, draft=draft, k=4, temperature=[0, 0.7, 0], **ASCII)
    assert [r.drafter for r in results[:2]] == ["string-level", "vocabulary-intersection"]
    assert [(r.stats.acceptance, r.stats.rounds) for r in results[:2]] == [(1, 8), (1, 8)]
    assert [r.stats.drafter_counts["lossy"] for r in results] == [0, 0, 16]
    assert not any(round_.drafts for round_ in results[2].trace[:16])
    assert results[2].trace[16].drafts


@pytest.mark.thorough
def test_a_text_longer_than_the_window_is_still_drafted_for(pair):
    target, draft = pair
    drafter = sj.drafters.CrossTokenizer(draft, window=16)
    (plain,), (result,) = (
        sj.generate(target, "hi" * 30, draft=d, k=4, **ASCII) for d in (None, drafter)
    )
    assert result.tokens == plain.tokens and all(round_.drafts for round_ in result.trace)
