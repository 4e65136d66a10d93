"""What the default controller makes of a user's own function, and of a drafter's own cost."""

import jax
import jax.numpy as jnp
import pytest

import specjax as sj
from specjax.controllers import Price
from specjax.decoder.pricing import tariff_for, widths_for

PARAMS = {"table": jnp.roll(jnp.eye(16), 1, axis=1)}  # each token is followed by the next


def apply(params, tokens):
    return params["table"][tokens]


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("is_shown", [True, False])
def test_a_function_without_a_cache_verifies_any_width_at_one_price(rows, is_shown):
    arguments = (apply, PARAMS) if is_shown else (lambda _, tokens: apply(PARAMS, tokens), None)
    target = sj.from_function(*arguments, vocab_size=16, context_length=64)
    decoder = sj.Decoder(target, draft="lookup")
    tariff = tariff_for(decoder, rows)
    price = Price.of(decoder.drafter, target, 8, tariff)
    assert tariff.depth == 8 and price.rounds.tolist() == [1] * 9
    assert (price.row, price.cliff) == (0, (0, 0))

    state = jax.eval_shape(lambda key: sj.init(decoder, [[1]] * rows, key), jax.random.key(0))
    assert widths_for(decoder, state) == (9,)  # so the function is compiled once


class Counts(sj.Drafter):
    """It counts on from the frontier, and its cost is a field, which is traced."""

    price: float

    def propose(self, state, context, stream):
        last = jnp.take_along_axis(context.tokens, context.length[:, None] - 1, axis=1)
        return sj.Draft(last + 1 + jnp.arange(context.k)[None, :], context.limit), state

    def cost(self, target):
        return self.price


@pytest.mark.thorough
def test_a_drafters_cost_may_be_one_of_its_fields():
    target = sj.from_function(apply, PARAMS, vocab_size=16, context_length=64)
    cheap, dear = (
        sj.generate(target, [0], draft=Counts(price), max_new_tokens=14)[0] for price in (0.01, 5.0)
    )
    assert cheap.tokens == dear.tokens == list(range(1, 15))
    assert dear.stats.proposed == 4 < cheap.stats.proposed
