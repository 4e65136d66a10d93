"""What is chosen on devices that this machine need not have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax_kernels
from specjax_kernels import self_test
from specjax_kernels.attention import tiles, triton
from specjax_models.devices import backends
from tests.kernels.backends import MOSAIC, where_it_runs


@pytest.fixture
def choose_on(monkeypatch):
    def choose(platform, name="auto", obstacle=None, fault=None):
        monkeypatch.setattr(backends, "_platform", lambda _: platform)
        monkeypatch.setattr(specjax_kernels, "obstacle", lambda n: "mosaic" in n and obstacle)
        monkeypatch.setattr(self_test, "fault", lambda _: fault)
        backends._passes_self_test.cache_clear()
        return backends.choose(name)

    yield choose
    backends._passes_self_test.cache_clear()


def test_each_device_gets_its_kernels(choose_on):
    assert choose_on("tpu").name == choose_on("tpu", "pallas").name == "pallas-tpu"
    assert choose_on("gpu").name == "xla"
    assert choose_on("cuda", obstacle="it is no Hopper").name == "pallas-triton"
    assert choose_on("cuda", "pallas-triton").name == "pallas-triton"
    hopper = choose_on("cuda")
    assert (hopper.name, hopper.fallback) == ("pallas-mosaic-gpu", "pallas-triton")
    with pytest.warns(UserWarning, match="failed its trial: wrong; using pallas-triton"):
        assert choose_on("cuda", fault="wrong").name == "pallas-triton"


def test_a_back_end_that_is_named_runs_or_raises(choose_on):
    assert choose_on("cuda", "pallas-mosaic-gpu").fallback is None
    with pytest.raises(ValueError, match="cannot run: it is no Hopper"):
        choose_on("cuda", "pallas-mosaic-gpu", obstacle="it is no Hopper")
    with pytest.raises(ValueError, match="cannot run on JAX's tpu device"):
        choose_on("tpu", "pallas-mosaic-gpu")


@pytest.mark.parametrize("window", [None, 40])
def test_no_slot_is_read_for_padding(window, monkeypatch):
    """The first row is finished. The second has one token, and padding whose window starts at 0."""
    ranges = []

    def record(queries, keys, values, lengths, visible, *, starts, ring, **_):
        ranges.extend(np.transpose(tiles.live_range(lengths, visible, starts, 128, ring)).tolist())
        return queries

    monkeypatch.setattr(backends.specjax_kernels, "verification_attention", record)
    cache, visible = jnp.ones((2, 1, 1, 128, 8)), jnp.zeros((2, 2, 2), bool).at[1, 0, 0].set(True)
    arguments = (jnp.ones((2, 2, 1, 8)), cache, cache, jnp.array([70, 90]), visible, 0)
    starts = window and jnp.array([[70 - window, 0], [90 - window, 0]])
    backends.Backend("cpu", "pallas-triton-interpret").attend(*arguments, starts=starts)
    assert ranges == [[0, 0], [50 if window else 0, 91]]


def test_the_fallback_attends_to_a_cache_that_mosaic_gpu_refuses():
    cache, visible = jnp.ones((1, 1, 1, 9, 16)), jnp.ones((1, 1, 1), bool)
    arguments = (jnp.ones((1, 1, 1, 16)), cache, 3 * cache, jnp.array([4]), visible, 0)
    mosaic = "pallas-mosaic-gpu-interpret"
    either = backends.Backend("cpu", mosaic, fallback="pallas-triton-interpret")
    assert (either.attend(*arguments) == 3).all()
    with pytest.raises(ValueError, match="cannot run"):
        backends.Backend("cpu", mosaic).attend(*arguments)


@pytest.mark.parametrize("backend", [where_it_runs("pallas-triton-interpret"), *MOSAIC])
def test_sound_kernels_pass_the_trial_even_inside_a_trace(backend):
    faults = []
    jax.eval_shape(lambda: faults.append(self_test.fault(backend)))
    assert faults == [None]


def test_the_trial_names_a_fault(monkeypatch):
    monkeypatch.setattr(triton, "attend", lambda q, *_, **__: jnp.zeros(q.shape))
    assert "verification_attention differs" in self_test.fault("pallas-triton-interpret")
    monkeypatch.setattr(triton, "attend", lambda *_, **__: 1 / 0)
    assert self_test.fault("pallas-triton-interpret") == "ZeroDivisionError: division by zero"
