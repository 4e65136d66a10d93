"""The proposal check finds drafts that do not follow their q, and only those."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom, kstest

import specjax as sj
from experiments import failure_lab
from specjax.checker import proposal
from specjax.checker.harness import Harness
from specjax.checker.proposal import check_proposal
from specjax.checker.toy import toy_pair
from specjax.rules import TokenRule
from specjax.sampling.settings import Request

SIZE, K, KEYS = 1024, 3, 1024
TARGET, DRAFT = toy_pair(np.random.default_rng(0), SIZE, [0], 8, zeros=False)
IDS = np.arange(SIZE)
FLAT, UNEVEN = np.zeros(SIZE), np.random.default_rng(1).normal(size=SIZE)


class Planted(sj.Drafter):
    """This drafter's leaves choose its fault, so all the faults share one compiled program."""

    reported: jax.Array
    drawn: jax.Array
    numbers: jax.Array
    dropped_from: int

    def propose(self, state, context, stream):
        drawn, q = (jnp.tile(x, (len(context.length), 1, 1)) for x in (self.drawn, self.reported))
        tokens = jnp.stack([stream.categorical(drawn[:, i], self.numbers[i]) for i in range(K)], 1)
        return sj.Draft(tokens, K - (tokens[:, -1] >= self.dropped_from), q), state


def planted(q, last=None, numbers=range(K), dropped_from=SIZE):
    """Returns a harness whose drafts all report `q`, though the last is drawn from `last`."""
    rows = [q] * K, [q] * (K - 1) + [q if last is None else last]
    drafter = Planted(*map(np.float32, rows), np.int32(numbers), np.int32(dropped_from))
    return harness_for(draft=drafter, k=K)


def harness_for(**method):
    return Harness(sj.Decoder(TARGET, **method), sj.step, [Request([0], K, 8, temperature=1.0)], 1)


def checked(harness, seed=0):
    return check_proposal(harness, KEYS, np.random.default_rng(seed), later=False)


def only(kept, logits):
    return np.where(kept, logits, -np.inf)


@pytest.mark.parametrize("q", [FLAT, UNEVEN, 5 * UNEVEN, only(IDS == 7, FLAT)])
def test_an_honest_drafter_passes_with_uniform_points(q):
    honest, rng = planted(q), np.random.default_rng(0)
    finding = checked(honest)
    assert (finding.status, finding.figures["drafts"]) == ("passed", K * KEYS)
    points = proposal._points(proposal._sample(honest.decoder, honest.initial, KEYS, rng))
    assert kstest(points[:, 1:], "uniform", axis=0).pvalue.min() > 1e-4


SCATTERED = IDS % 2 == 0  # no run of ids, and no range of probabilities, has too many of them


@pytest.mark.parametrize(
    ("fault", "sign"),
    [
        ({"q": UNEVEN, "last": only(IDS < 0.95 * SIZE, UNEVEN)}, "order of their ids, the first"),
        ({"q": UNEVEN, "last": 1.4 * UNEVEN}, "least likely to the likeliest"),
        ({"q": FLAT, "last": only(SCATTERED, FLAT)}, "most overdrawn"),
        ({"q": FLAT, "numbers": [0, 1, 1]}, "counted on from the parent"),
        ({"q": UNEVEN, "dropped_from": 0.9 * SIZE}, "order of their ids, the first"),
        ({"q": only(IDS > 10, FLAT), "last": FLAT}, "under the q that it reports is 0"),
    ],
    ids=["shortlist", "temperature", "scattered", "shared noise", "dropped", "outside q"],
)
def test_a_fault_in_the_last_draft_alone_is_found_and_placed(fault, sign):
    finding = checked(planted(**fault))
    assert finding.status == "failed"
    assert f"draft {K} " in finding.summary and sign in finding.summary


def test_the_stated_shift_is_detected():
    shift = checked(planted(FLAT)).figures["detectable_shift"]
    moved = np.log(np.where(IDS < SIZE // 2, 0.5 + shift, 0.5 - shift))
    assert shift < 0.16 and checked(planted(FLAT, moved)).status == "failed"


def test_the_alarms_of_all_its_tests_add_up_to_less_than_the_stated_rate(monkeypatch):
    rejects, chances = proposal.rejects, []

    def counted(observed, cuts, n, share):
        counts = np.arange(n + 1)[:, None]
        chances.append(binom.pmf(counts, n, cuts)[rejects(counts / n, cuts, n, share)].sum())
        return rejects(observed, cuts, n, share)

    monkeypatch.setattr(proposal, "rejects", counted)
    stated = checked(planted(UNEVEN)).figures["false_alarm_rate"]
    assert stated / 100 < sum(chances) < stated == 1e-6


class WithReplacement(TokenRule):
    """This rule draws each sibling from the whole q, but reports q without the earlier ones."""

    def draw(self, stream, q, unused, index, depth):
        return stream.categorical(jnp.where(depth == 1, q, unused), index), unused


@pytest.mark.thorough
def test_a_fault_in_the_second_level_of_a_tree_is_found():
    finding = checked(harness_for(draft=DRAFT, tree=[2, 2], rule=WithReplacement()))
    # Drafts 4 and 6 are the younger siblings of that level, and either may repeat a token first.
    assert finding.status == "failed" and re.search("draft [46] was", finding.summary)


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("drafter", [failure_lab.TemperatureOnly, failure_lab.FlatterWhenLong])
def test_a_target_is_tried_with_settings_and_a_long_text(drafter):
    class Real(drafter):
        def init(self, context):
            if context.vocab_size < 100:
                raise ValueError("it is made for a real vocabulary")
            return ()

    options = {"k": 1, "layout": "replay_frontier", "samples": 8, "max_new_tokens": 4}
    (failure,) = sj.check(Real, target=failure_lab.small_target(), **options).failures
    assert failure.check == "proposal" and failure.model.endswith("settings and a long text")


@pytest.mark.hub
def test_a_shortlist_is_caught_on_distilgpt2():
    target = sj.load("distilbert/distilgpt2", progress=False)
    options = {"k": 1, "layout": "replay_frontier", "vocab_size": 3, "samples": 2000}
    (failure,) = sj.check(failure_lab.Shortlist, target=target, **options).failures
    assert (failure.check, failure.model) == ("proposal", target.card.name)
