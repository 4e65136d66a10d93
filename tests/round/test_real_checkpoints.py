"""Published checkpoints against transformers: `pytest -m hub`."""

import pytest

import specjax as sj
from specjax.inputs.chat import ChatOptions
from specjax.inputs.prompts import encode_all
from tests import golden
from tests.support.weights import load_peak

pytestmark = pytest.mark.hub

DRAFTS = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2": "distilbert/distilgpt2",
}


@pytest.fixture(scope="module", params=DRAFTS)
def pair(request):
    target, draft = (
        sj.load(name, dtype="float32") for name in (request.param, DRAFTS[request.param])
    )
    return target, draft, golden.read("real")[request.param]


def test_prompts_are_encoded_as_transformers_does(pair):
    target, _, cases = pair
    encoded = encode_all(target.card, [case["prompt"] for case in cases], chat=ChatOptions())
    assert encoded == [case["ids"] for case in cases]


@pytest.mark.long(keep=6)
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("k", [0, 1, 4, 7])
def test_greedy_tokens_equal_those_of_transformers(pair, k, batch_size):
    target, draft, cases = pair
    prompts = [case["prompt"] for case in cases]
    results = sj.generate(
        target, prompts, draft=draft, k=k, max_new_tokens=48, batch_size=batch_size
    )
    assert [(r.tokens, r.text) for r in results] == [(c["tokens"], c["text"]) for c in cases]
    assert (sum(r.stats.accepted for r in results) > 0) == (k > 0)


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantize": "int8"}])
def test_loading_peaks_below_its_limit(options):
    _, peak, weights = load_peak("HuggingFaceTB/SmolLM2-360M-Instruct", **options)
    assert peak < 1.5 * weights + 2**30
