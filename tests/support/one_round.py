"""This module enumerates one round for a p and a q that are the same after every text."""

import collections

import jax
import numpy as np

import specjax as sj
from specjax.checker import enumeration
from specjax.checker.exact import in_float64
from specjax.checker.harness import Harness
from specjax.checker.toy import ROWS, Toy, toy_card
from specjax.core.state import Status
from specjax.sampling.settings import Request
from specjax_models.devices.backends import Backend

TOY_A = [0.30, 0.55, 0.15], [0.6, 0.3, 0.1]


def constant(probabilities):
    """Returns a toy model that always gives these probabilities, plus an EOS that never comes."""
    with np.errstate(divide="ignore"):
        table = np.log(np.tile([*probabilities, 0], (ROWS, 1)))
    return Toy(table, toy_card(len(probabilities) + 1), Backend("cpu", "xla"))


@jax.jit
def _once(decoder, state):
    """Runs one round, and then marks every row as finished."""
    state, info = sj.step(decoder, state)
    return state.replace(status=0 * state.status + Status.LENGTH), info


def law(p, q, temperature=1.0, **method):
    """Returns the probability of each tuple of tokens that one round may add to the text."""
    with in_float64():
        decoder = sj.Decoder(constant(p), **{"draft": constant(q), "k": 4} | method)
        request = Request([0], decoder.extent.depth, 8, temperature=temperature)
        return enumeration.enumerate_laws(Harness(decoder, _once, [request], 256)).laws[0]


def accepted(*models, **method):
    """Returns the expected number of accepted drafts in one round."""
    return sum((len(tokens) - 1) * mass for tokens, mass in law(*models, **method).items())


def first_token(found):
    """Returns the distribution of the first token, of three, under a result of `law`."""
    masses = collections.Counter()
    for tokens, mass in found.items():
        masses[tokens[0]] += mass
    return [masses[token] for token in range(3)]
