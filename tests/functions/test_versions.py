"""Changing weights: what it costs, what it reaches, and that no stale cache is used."""

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.core.state import Status
from specjax_models.contract import digests
from tests.functions.networks import PROMPTS, cached, greedy, weights

KEY = jax.random.key(0)


def decoder(target=0, draft=0):
    """Around these versions. Each has weights of its own."""
    model = cached()
    return sj.Decoder(
        model.with_params(weights(target), version=target),
        draft=model.with_params(weights(draft, 0.2), version=draft),
        k=2,
    )


@pytest.fixture(scope="module")
def midway():
    return sj.step(decoder(), sj.init(decoder(), PROMPTS, KEY, max_new_tokens=9))[0]


def test_new_weights_are_not_compiled_for_copied_read_or_donated(monkeypatch, compilations):
    def forbidden(array):
        raise AssertionError("the weights were read")

    monkeypatch.setattr(digests, "array_digest", forbidden)
    model = cached(version=0)
    assert sj.generate(model, [1], max_new_tokens=6)[0].version == 0
    with compilations() as events:
        for seed, version in enumerate([1, np.int64(2), "step 3", None], start=1):
            params = weights(seed)
            with jax.transfer_guard("disallow_explicit"):
                new = model.with_params(params, version=version)
            (result,) = sj.generate(new, [1], max_new_tokens=6)
            assert result.version == new.version == (version or new.version) is not None
            assert result.manifest.adapter == f"version {new.version!r}"
            assert all(new.params[name] is leaf for name, leaf in params.items())
    assert events == [] and model.version == 0 and cached().version is None
    assert result.tokens == greedy([1], 6, weights(4)) != greedy([1], 6, weights(0))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((model.params, new.params)))


@pytest.mark.thorough
def test_a_loaded_model_takes_new_weights_and_they_reach_early_exit(tiny, compilations):
    old, other = tiny(), tiny(seed=9)
    options = {"prompts": "hi", "draft": "early-exit:1", "k": 4}
    options |= {"max_new_tokens": 24, "temperature": 1}
    (before,), (expected,) = (sj.generate(model, **options) for model in (old, other))
    with compilations() as events:
        (found,) = sj.generate(old.with_params(other.params, version="new"), **options)
    assert events == [] and (found.version, old.version) == ("new", None)
    assert found.tokens == expected.tokens != before.tokens
    assert found.trace.rounds == expected.trace.rounds  # with each draft's q
    assert not any(leaf.is_deleted() for leaf in [*old.params.values(), *other.params.values()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": np.ones(1)}, "unknown entry 'extra'"),
        ({"head": np.ones(3)}, r"the new head is float32\[3\], and was float32\[16, 12\]"),
        ({"head": np.ones((16, 12), np.float16)}, "the new head is float16"),
    ],
)
def test_weights_of_another_layout_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        cached().with_params(weights() | change)


@pytest.mark.parametrize("changed", ["target", "draft"])
def test_a_stale_cache_halts_the_round_until_it_is_refreshed(midway, changed):
    new = decoder(**{changed: 1})
    state, info = sj.step(new, midway)
    assert state.output() == midway.output() and not info.count.any()
    assert (state.status == Status.STALE).all()
    with pytest.raises(sj.errors.StaleCache, match="refresh"):
        state.raise_on_fault()

    state = sj.refresh(new, state)
    sj.Journal(new, state)
    while state.running.any():
        state, _ = sj.step(new, state)
    assert state.output() == [
        old + greedy(prompt + old, 9 - len(old), new.target.params)
        for prompt, old in zip(PROMPTS, midway.output(), strict=True)
    ]


@pytest.mark.parametrize(
    ("changed", "error"),
    [("target", sj.errors.AdapterMismatch), ("draft", sj.errors.DraftAdapterMismatch)],
)
def test_the_host_refuses_a_stale_cache(midway, changed, error, tmp_path):
    new = decoder(**{changed: 1})
    sj.save(tmp_path, decoder(), midway)
    for use in [
        lambda: sj.Journal(new, midway),
        lambda: sj.admit(new, midway, 0, [1], KEY),
        lambda: sj.save(tmp_path, new, midway),
        lambda: sj.resume(tmp_path, new),
    ]:
        with pytest.raises(error):
            use()
    resumed = sj.resume(tmp_path, decoder())
    assert sj.step(decoder(), resumed)[0].output() == sj.step(decoder(), midway)[0].output()


def test_a_version_may_be_traced():
    new = jax.jit(lambda model, step: model.with_params(model.params, version=step + 1))
    assert new(cached(), 6).version == 7
