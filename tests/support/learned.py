"""This module helps to test learned drafters: it perturbs their weights and reads their drafts."""

import jax
import numpy as np

import specjax as sj
from specjax.round import propose

_propose = jax.jit(propose)


def shaken(drafter):
    """Returns the drafter with noise on its weights, since zeros and ones hide wrong wiring."""
    rng = np.random.default_rng(0)
    noise = {name: rng.normal(0, 0.1, x.shape) for name, x in drafter.params.items()}
    return drafter.with_params({n: x + noise[n].astype("f") for n, x in drafter.params.items()})


def drafted_logits(target, drafter, prompt, *, rounds, **options):
    """Yields, before each round, the text, the path to each draft and the log of each q.

    The rule keeps about half of the drafts whatever they are, so that caches move and roll back.
    """
    options = {"k": sj.controllers.Fixed()} | options
    decoder = sj.Decoder(target, draft=drafter, rule=sj.rules.Relaxed(top=170, gap=99), **options)
    state = sj.init(decoder, [prompt], jax.random.key(0), temperature=1.0)
    for done in range(rounds):
        state = sj.step(decoder, state)[0] if done else state
        draft = jax.device_get(_propose(decoder, state)[1])
        tokens, ancestry = draft.tokens[0], np.asarray(draft.ancestry[0, 1:, 1:])
        paths = [tokens[ancestry[i]][:-1].tolist() for i in range(draft.count[0])]
        yield prompt + state.output()[0], paths, jax.nn.log_softmax(draft.logits[0, : len(paths)])
