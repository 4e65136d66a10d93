import jax
import numpy as np
import pytest

import specjax as sj
from tests.support.plug_ins import Affine, Penalty


@pytest.fixture(scope="module")
def model(table):
    return table(jax.nn.softmax(np.array([2, 1.5, 0])))


def test_each_position_has_its_own_history_and_rejected_drafts_leave_none(table, model):
    options = {"k": [1, 2, 3, 5], "processors": [Penalty(0.6)], "max_new_tokens": 8}
    for draft, acceptance in (model, 1), (table([0, 0, 1]), pytest.approx(0.1, abs=0.07)):
        results = sj.generate(model, [[0]] * 4, draft=draft, **options)
        assert [r.tokens for r in results] == [[0, 1, 0, 1, 0, 1, 0, 2]] * 4
        assert results[0].stats.acceptance == acceptance


@pytest.mark.thorough
def test_processors_run_in_order_and_the_draft_may_have_its_own(model):
    flip, bias = Affine(scale=-1.0, bias=(0.0, 0.0)), Affine(bias=(0.0, 3.0))
    for ours, theirs, token in ([flip, bias], [bias, flip], 1), ([bias, flip], [flip, bias], 2):
        options = {"processors": ours, "draft_processors": theirs, "max_new_tokens": 3}
        (result,) = sj.generate(model, [0], draft=model, k=1, **options)
        assert (result.tokens, result.stats.accepted) == ([token] * 3, 0)


def test_bad_processors_are_named(model):
    class Narrow(sj.LogitsProcessor):
        def process(self, state, logits):
            return logits[:, :2]

    with pytest.raises(ValueError, match=r"Narrow gave logits of shape \(1, 2\)"):
        sj.generate(model, [0], processors=[Narrow()])
    for given in Penalty(), [Penalty], [len]:
        with pytest.raises(TypeError, match="list of LogitsProcessor instances"):
            sj.Decoder(model, processors=given)
