"""What a seed, a budget and a row's neighbours do to its sampled tokens."""

import pytest

import specjax as sj
from tests import golden


@pytest.fixture
def sampled(tiny):
    def tokens(prompts, **options):
        usual = {"draft": tiny(noise=0.05), "k": 4, "temperature": 1.0, "max_new_tokens": 20}
        return [r.tokens for r in sj.generate(tiny(), prompts, **usual | options)]

    return tokens


def test_a_prompts_tokens_depend_on_its_own_settings_alone(sampled):
    prompts = golden.read("tiny")["prompts"]
    settings = {
        "seed": [7, 2**40 + 7, 7, 3],
        "temperature": [1.0, 0.7, 0.0, 2.0],
        "max_new_tokens": [20, 9, 14, 3],
    }
    alone = [
        sampled(prompt, **{name: values[i] for name, values in settings.items()})[0]
        for i, prompt in enumerate(prompts)
    ]
    assert sampled(prompts, **settings) == alone
    backwards = {name: values[::-1] for name, values in settings.items()}
    assert sampled(prompts[::-1], batch_size=1, **backwards) == alone[::-1]


def test_one_seed_gives_each_prompt_its_own_repeatable_stream(sampled):
    first = sampled([[5]] * 4, seed=7)
    others = sampled([[5]] * 4, seed=8) + sampled([[5]] * 4, seed=2**32 + 7)
    assert len({tuple(row) for row in first + others}) == 12
    assert all(len(set(row)) > 10 for row in first)
    assert sampled([[5]] * 4, seed=7, batch_size=1) == first


def test_a_shorter_budget_gives_a_prefix(sampled):
    rows = sampled([[5]] * 20, seed=[1] * 20, max_new_tokens=list(range(1, 21)), batch_size=4)
    assert rows == [rows[-1][:size] for size in range(1, 21)]
