import json
import re
import sys

import jsonschema
import numpy as np
import pytest

import specjax as sj
from specjax.sampling import grammar
from tests.support import checkpoints
from tests.support.small_vocabulary import CARD

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "x/y", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
PATTERN = r"[0-9]{2}/[a-f]+( é)?"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    def load(noise):
        config = checkpoints.llama(eos_token_id=checkpoints.EOS, vocab_size=261)  # padded
        tensors = checkpoints.random_tensors(config, noise=noise)
        return sj.load(checkpoints.write(tmp_path_factory.mktemp("m"), config, tensors))

    return load(0.0), load(0.05)


def generate(pair, prompts, **options):
    usual = {"draft": pair[1], "k": 4, "temperature": 1.0, "max_new_tokens": 58}
    return sj.generate(pair[0], prompts, **usual | options)


@pytest.mark.thorough
def test_sampled_outputs_validate_unless_they_are_reported_as_cut(pair):
    results = generate(pair, "a", n=200, json_schema=SCHEMA)
    whole = [r for r in results if r.finish_reason == "stop"]
    for result in whole:
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert all(len(r.tokens) == 58 for r in results if r.finish_reason == "length")
    assert 100 < len({r.text for r in whole}) < 200
    assert np.mean([r.stats.acceptance for r in results]) > 0.8  # the draft is constrained too


@pytest.mark.thorough
def test_rows_differ_in_their_grammar_and_rejections_leave_no_trace(pair):
    options = {
        "regex": [PATTERN, None, None] * 3,
        "json_schema": [None, json.dumps(SCHEMA), None] * 3,
    }
    prompts = list("abcdefghi")
    found = generate(pair, prompts, temperature=0, **options)
    plain = generate(pair, prompts, temperature=0, k=[0] * 8 + [4], **options)
    assert [r.tokens for r in found] == [r.tokens for r in plain]
    assert any(r.stats.acceptance < 1 for r in found[::3] + found[1::3])
    results = generate(pair, "a", n=16, regex=PATTERN)
    assert sum(result.finish_reason == "stop" for result in results) >= 8
    for result in results:  # a text that was cut must be the start of a match
        endings = [""] if result.finish_reason == "stop" else ["", "é"]
        assert any(re.fullmatch(PATTERN, result.text + ending) for ending in endings)


def test_a_rolled_back_matcher_allows_what_a_fresh_one_does(pair):
    card, rng = pair[0].card, np.random.default_rng(0)
    source = grammar.source(card, json.dumps(SCHEMA), None).decode()
    used, text = grammar.Grammar(card, source), []
    for _ in range(300):
        mask = used.after(0, text)
        assert mask == grammar.Grammar(card, source).after(0, text)
        if mask is None or rng.random() < 0.1:
            text = text[: -rng.integers(1, 4)]
        else:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, "u1"), bitorder="little"))
            text = [*text, int(rng.choice(allowed) if rng.random() < 0.9 else rng.integers(261))]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(a"}, "regex is not valid"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": r"[^\s\S]"}, "no text that the target can spell|not valid"),
        ({"regex": "a(?=b)"}, "regex is not valid or not supported"),
        ({"json_schema": "{oops"}, "not valid JSON"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
    ],
)
def test_a_bad_grammar_is_refused_before_anything_runs(pair, options, cause):
    with pytest.raises(ValueError, match=cause) as error:
        generate(pair, "a", **options)
    assert "no_forcing" not in str(error.value)


def test_openais_wrappers_are_taken_off(pair):
    wrapped = {"name": "person", "strict": True, "schema": SCHEMA}
    forms = SCHEMA, wrapped, {"type": "json_schema", "json_schema": wrapped}
    assert len({grammar.source(pair[0].card, json.dumps(form), None) for form in forms}) == 1


def test_a_first_token_is_matched_without_the_space_that_it_loses():
    def allowed(regex, output):
        compiled = grammar.Grammar(CARD, grammar.source(CARD, None, regex).decode())
        bits = np.unpackbits(np.frombuffer(compiled.after(0, output), "u1"), bitorder="little")
        return np.flatnonzero(bits).tolist()

    a, spaced_ab, eos = 0, 7, 15
    assert allowed("(ab)?( ab)*", []) == [a, spaced_ab, eos]
    assert allowed("(ab)?( ab)*", [spaced_ab]) == [spaced_ab, eos]
    with pytest.raises(ValueError, match="no text that the target can spell"):
        allowed(" ab", [])


def test_what_a_grammar_needs_is_named(tiny, pair, monkeypatch):
    with pytest.raises(ValueError, match="needs a target with an EOS"):
        sj.generate(tiny(), "a", regex="a")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"specjax\[grammar\]"):
        generate(pair, "a", regex="new")
