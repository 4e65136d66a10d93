"""What a mixture of experts is priced at, and the count of the experts that its passes read."""

import json

import jax
import numpy as np
import pytest

import specjax as sj
from experiments.support.model_configs import LLAMA_1B, QWEN3_30B_A3B
from specjax.cli import generate, main
from specjax.controllers.tariffs import padded_verify, pass_costs
from specjax.ledger import Costs, Ledger
from specjax_models.devices.backends import Backend
from specjax_models.devices.costs import RATES, Work
from tests.scale.abstract_models import abstract_model
from tests.support import families
from tests.support.checkpoints import write
from tests.support.tiers import thorough

GPU, NAME = Backend("cuda", "xla"), "qwen3-moe"
PROMPTS = [[5, 9, 200], [17]]


def mixture(experts=128, chosen=8, backend=GPU):
    sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "num_hidden_layers": 2}
    return abstract_model(QWEN3_30B_A3B | sizes | {"vocab_size": 64}, backend)


@pytest.mark.parametrize(
    ("experts", "chosen", "growth"),
    [(128, 8, [1.9, 3.6, 6.5, 10.3]), (256, 8, [2, 3.8, 7.2, 12.7]), (32, 4, [1.9, 3.3, 5.3, 7.1])],
)
def test_the_bytes_grow_with_the_distinct_experts_and_the_products_do_not(experts, chosen, growth):
    model, one_expert = mixture(experts, chosen), 2 * 3 * 2048 * 768  # its weights in both layers
    others = Work.dense(model).size - 2 * experts * one_expert
    works = [model.work(tokens) for tokens in (1, 2, 4, 8, 16)]
    found = [(work.size - others) / (2 * chosen * one_expert) for work in works]
    assert found == pytest.approx([1, *growth], abs=0.05)
    active = Work.dense(model).weights - (experts - chosen) * one_expert
    assert [work.weights for work in works] == pytest.approx([active] * 5)
    assert model.work(10_000).size == pytest.approx(Work.dense(model).size)


def test_qwen3_30b_a3b_has_its_published_active_weights():
    work = abstract_model(QWEN3_30B_A3B, GPU).work(1)
    assert 3.3e9 < work.weights < 3.4e9 and work.size == pytest.approx(2 * work.weights, rel=1e-3)


def test_a_table_that_a_pass_only_looks_up_is_not_priced():
    model = abstract_model(families.CONFIGS["gemma4"], GPU)
    table = Work.dense(model.per_layer.table).size
    assert table > 0 and model.work(4).size == Work.dense(model).size - table


def test_many_experts_are_not_mistaken_for_float32_weights():
    work = mixture().work(100_000)
    assert RATES["gpu"].cost(work, 100_000) == pytest.approx(1e5 * work.weights / 120, rel=0.01)
    few = mixture().work(4)  # XLA on a CPU widens all that it reads
    assert RATES["cpu"].cost(few, 1) == pytest.approx(2 * few.size, rel=1e-3)


def test_the_ledger_and_the_controller_pay_for_experts_and_not_for_padding():
    target = abstract_model(QWEN3_30B_A3B, GPU)
    one, many = (Costs.expected(target, draft="lookup", k=4, batch_size=n) for n in (1, 64))
    dense = Costs.expected(abstract_model(LLAMA_1B, GPU), draft="lookup", k=4)
    assert one.verify[4] > 2 and many.verify[4] < 1.1 and dense.verify[4] < 1.01
    unpadded = [cost - 1 for cost in pass_costs(target, 1, 3)[1:]]
    assert padded_verify(target, 1, [9, 9]) == pytest.approx(unpadded, abs=0.01)


def test_a_mixture_drafts_at_the_price_of_its_active_bytes():
    target = mixture(8, 8)
    assert sj.Decoder(target, draft=mixture(128, 8)).drafter.cost(target) == pytest.approx(1, 0.01)
    dense = sj.Decoder(target, draft=target).drafter
    assert dense.cost(mixture(128, 8)) == pytest.approx(1, 0.01)


@pytest.fixture(scope="module")
def by_token(tmp_path_factory):
    """A mixture whose layers add nothing, and a count of the experts that some tokens choose."""
    tensors = families.random_tensors(NAME)
    tensors |= {k: 0 * v for k, v in tensors.items() if "o_proj" in k or "down_proj" in k}
    choices = []
    for layer in "model.layers.0", "model.layers.1":
        x = tensors["model.embed_tokens.weight"].astype(float)
        x *= tensors[f"{layer}.post_attention_layernorm.weight"][None, :]
        choices.append(np.argsort(-x @ tensors[f"{layer}.mlp.gate.weight"].T)[:, :2])
    tensors["lm_head.weight"] = np.roll(tensors["model.embed_tokens.weight"], 1, axis=0)
    folder = write(tmp_path_factory.mktemp("by-token"), families.CONFIGS[NAME], tensors)
    return folder, lambda tokens: sum(len(np.unique(each[list(tokens)])) for each in choices)


@pytest.mark.parametrize("layout", ["replay_frontier", thorough("retained_frontier")])
def test_each_row_counts_the_distinct_experts_of_its_own_live_tokens(by_token, layout):
    (folder, count), is_retained = by_token, layout == "retained_frontier"
    decoder = sj.Decoder(sj.load(folder), draft="lookup", k=3, layout=layout)
    prompts = [[1, 2, 3, 4, 9, 1], [7], [20, 21, 22, 23, 24, 25, 26, 19]]
    state = sj.init(decoder, prompts, jax.random.key(0), max_new_tokens=[30, 30, 0])
    prompts[2] = None  # that row never runs
    expected = [count(prompt[-1:]) * is_retained if prompt else 0 for prompt in prompts]
    sizes = set()
    for _ in range(5):
        before, (state, info) = state.frontier.tolist(), sj.step(decoder, state)
        for row in 0, 1:
            drafts = info.log.tokens[row, : int(info.proposed[row])].tolist()
            passes = (
                [drafts, [int(state.frontier[row])]] if is_retained else [[before[row], *drafts]]
            )
            expected[row] += sum(map(count, passes))
            sizes.add(len(drafts))
        assert state.tally.experts.tolist() == expected
    assert {0, 3} <= sizes


@pytest.mark.thorough
def test_the_count_reaches_the_statistics_the_ledger_and_the_json(by_token, tiny, capsys):
    folder, count = by_token
    results = sj.generate(sj.load(folder), [*PROMPTS, [3]], max_new_tokens=[6, 3, 2], batch_size=2)
    assert [result.stats.experts_read for result in results] == [24, 12, 8]  # 2 in each of 2 layers
    assert count([5]) == results[0].stats.experts_per_round == Ledger.of(results).experts == 4
    assert "reads 4.0 distinct experts" in str(Ledger.of(results))
    assert (
        main(
            [
                "generate",
                "--target",
                str(folder),
                "--prompt",
                "a",
                "--max-new-tokens",
                "3",
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["stats"]["experts_read"] == 12

    dense = sj.generate(tiny(), PROMPTS, max_new_tokens=2)
    assert dense[0].stats.experts_read is Ledger.of(dense).experts is None
    assert "experts" not in str(Ledger.of(dense)) + generate._json(dense[0], (0, 0), False)
