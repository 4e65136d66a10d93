import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from specjax_kernels import blocks, obstacle, store, verification_attention
from tests.kernels.backends import FLOAT32, KERNELS, MOSAIC, races_found
from tests.support.attention_cases import (
    CASES,
    LAYER,
    NARROWED,
    RING,
    in_a_ring,
    make_case,
    narrow,
    one_query_at_a_time,
)
from tests.support.tiers import grid, thorough

BACKENDS = ["xla", *FLOAT32]


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("backend", "case"),
    grid(
        BACKENDS,
        CASES,
        quick=lambda b, case: b == "xla" or case in ("odd sizes", "tree of two words"),
    ),
)
def test_matches_a_float64_loop(backend, case):
    inputs = make_case(**CASES[case])
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))
    np.testing.assert_allclose(attend(*inputs), one_query_at_a_time(*inputs), atol=5e-6)


@pytest.mark.long(keep=4)
@pytest.mark.parametrize(
    ("backend", "case", "window", "bias_rows"),
    grid(BACKENDS, NARROWED, quick=lambda _, case, *__: case == "several blocks"),
)
def test_windows_and_biases_match_a_float64_loop(backend, case, window, bias_rows):
    inputs = make_case(**CASES[case])
    options = narrow(inputs, window, bias_rows)
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))
    expected = one_query_at_a_time(*inputs, **options)
    np.testing.assert_allclose(attend(*inputs, **options), expected, atol=5e-6)


@pytest.mark.parametrize("backend", grid(KERNELS, quick=lambda backend: "tpu" not in backend))
def test_bfloat16_cache_matches_the_reference(backend):
    case = make_case(**CASES["several blocks"] | {"capacity": 1104})
    queries, keys, values, *rest = map(jnp.asarray, case)
    inputs = (queries, keys.astype(jnp.bfloat16), values.astype(jnp.bfloat16), *rest)
    actual = verification_attention(*inputs, layer=LAYER, backend=backend)
    expected = verification_attention(*inputs, layer=LAYER)
    assert actual.dtype == jnp.float32 and np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, atol=2**-7)  # the weights are rounded to 8 bits


@pytest.mark.parametrize("backend", ["xla", *KERNELS])
@pytest.mark.parametrize("capacity", [256, thorough(384)])
def test_a_ring_matches_a_float64_loop_over_the_whole_text(backend, capacity):
    """Queries of zero give equal weights, which a narrow cache does not round."""
    inputs = make_case(**RING)
    starts = narrow(inputs, capacity - 5, 0)["starts"]
    dtype = jnp.bfloat16 if "mosaic" in backend else np.float32
    queries, keys, values = (x.astype(dtype) for x in inputs[:3])
    attend = functools.partial(verification_attention, layer=LAYER, ring=True, backend=backend)
    for scale, tolerance in (0, 5e-6), (1, 2**-7 if "mosaic" in backend else 5e-6):
        text = (scale * queries, keys, values, *inputs[3:])
        actual = attend(*in_a_ring(text, starts, capacity), starts=starts)
        np.testing.assert_allclose(actual, one_query_at_a_time(*text, starts), atol=tolerance)


@pytest.mark.long(keep=3)
@pytest.mark.parametrize(
    ("backend", "programs", "ring"),
    grid(
        ["xla", *KERNELS],
        [1, 12],  # one split of each row, and several
        [False, True],
        quick=lambda backend, programs, ring: ring and (programs > 1 or "triton" in backend),
    ),
)
def test_sinks_match_a_float64_loop(backend, programs, ring):
    """One sink takes all of its head's weight, one none, and the others a share. A row is idle."""
    inputs = make_case([700, 3, 0], width=3, heads=6, kv_heads=2, dim=64, capacity=768)
    starts = narrow(inputs, 500, 0)["starts"]
    inputs[4][2], sinks = False, np.float32([0.5, 200, 6, -200, 3, -1])
    dtype, tolerance = (jnp.float16, 2**-10) if "mosaic" in backend else (np.float32, 5e-6)
    text = (*(x.astype(dtype) for x in inputs[:3]), *inputs[3:])
    attend = functools.partial(verification_attention, layer=LAYER, ring=ring, backend=backend)
    held = in_a_ring(text, starts, 640) if ring else text
    with blocks.using("attention", {"programs": programs}):
        actual = jax.jit(attend)(*held, starts=starts, sinks=sinks)
    expected = one_query_at_a_time(*text, starts, sinks=sinks)
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_a_ring_that_cannot_be_served_is_refused():
    inputs = make_case([1], 1, 1, 1, 64, 72)
    with pytest.raises(ValueError, match="multiple of 128, not 72; use xla"):
        verification_attention(*inputs, ring=True, backend="pallas-tpu-interpret")
    with pytest.raises(ValueError, match="a ring takes no bias"):
        verification_attention(*inputs, ring=True, bias=np.zeros((1, 1, 1, 72), np.float32))


NARROW_CASES = {  # a case, its window, and the rows of its bias
    "plain decoding": (dict(lengths=[0, 9], width=1, heads=2, kv_heads=2, dim=64), None, 0),
    "a chain": (dict(lengths=[595, 128, 0], width=5, heads=4, kv_heads=1, dim=128), None, 0),
    "wide heads": (dict(lengths=[330, 61], width=5, heads=4, kv_heads=2, dim=256), 200, 0),
    "a window and biases": (dict(lengths=[590, 3], width=5, heads=2, kv_heads=2, dim=64), 70, 2),
    "an empty window": (dict(lengths=[70, 0], width=2, heads=1, kv_heads=1, dim=64), 0, 1),
    "a tree of two words": (
        dict(lengths=[100, 7], width=41, heads=2, kv_heads=1, dim=128, tree=True, earlier=6),
        20,
        0,
    ),
    "prefill": (dict(lengths=[2, 64], width=140, heads=1, kv_heads=1, dim=64), None, 1),
    "less than a block": (
        dict(lengths=[3, 19], width=5, heads=3, kv_heads=1, dim=64, capacity=24),
        None,
        1,
    ),
}


def check_narrow_cache(backend, case, dtype=jnp.bfloat16):
    """Asserts that only the softmax weights are rounded to the cache's dtype.

    That tolerance could hide one wrong slot among hundreds. So it also tries queries of zero,
    whose equal weights need no rounding.
    """
    shapes, window, bias_rows = NARROW_CASES[case]
    inputs = make_case(**{"capacity": 600} | shapes)
    options = narrow(inputs, 10**6 if window is None else window, bias_rows)
    if window is None:
        del options["starts"]
    queries, keys, values = (x.astype(dtype) for x in inputs[:3])
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))

    def errors(queries, **options):
        arguments = (queries, keys, values, *inputs[3:])
        return abs(attend(*arguments, **options) - one_query_at_a_time(*arguments, **options))

    magnitude = one_query_at_a_time(queries, keys, abs(values), *inputs[3:], **options)
    rounding = float(jnp.finfo(dtype).eps) / 2 * magnitude
    np.testing.assert_array_less(errors(queries, **options), rounding + 5e-6)
    level = options | ({"bias": 0 * options["bias"]} if bias_rows else {})
    np.testing.assert_array_less(errors(np.zeros_like(queries), **level), 5e-6)


@pytest.mark.parametrize(
    ("backend", "case"),
    grid(
        MOSAIC, NARROW_CASES, quick=lambda _, case: case.startswith(("a window", "a tree", "less"))
    ),
)
def test_mosaic_matches_a_float64_loop(backend, case):
    check_narrow_cache(backend, case)


@pytest.mark.parametrize("backend", MOSAIC)
@pytest.mark.parametrize(
    ("case", "stages", "programs"),
    [
        ("a chain", 2, 1),
        thorough("a chain", 3, 6),
        thorough("wide heads", 2, 1),
        ("a window and biases", 1, 1),
    ],
)
def test_mosaic_goes_round_its_ring(backend, case, stages, programs):
    with blocks.using("attention", {"stages": stages, "programs": programs}):
        check_narrow_cache(backend, case, jnp.float16)


@pytest.mark.long(keep=2)
@pytest.mark.thorough
@pytest.mark.parametrize("backend", FLOAT32)
@pytest.mark.parametrize("case", NARROW_CASES)
def test_bfloat16_matches_a_float64_loop(backend, case):
    check_narrow_cache(backend, case)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("programs", [thorough(1), 8])
def test_rows_that_see_nothing_give_zeros_and_leave_the_others_alone(backend, programs):
    """Their caches hold only NaN, and so does the memory that the interpreters leave unwritten."""
    inputs = make_case([0, 300, 0, 0], width=2, heads=2, kv_heads=1, dim=64, capacity=640)
    queries, keys, values = (x.astype(jnp.bfloat16) for x in (0 * inputs[0], *inputs[1:3]))
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))
    for running in np.array([[0, 1, 0, 0], [0, 0, 0, 0]], bool):
        keys[~running] = values[~running] = np.nan
        rows = (queries, keys, values, inputs[3] * running, inputs[4] & running[:, None, None])
        with blocks.using("attention", {"programs": programs}):
            np.testing.assert_allclose(attend(*rows), one_query_at_a_time(*rows), atol=5e-6)


@pytest.mark.parametrize("backend", grid(KERNELS, quick=lambda backend: "triton" in backend))
def test_many_splits_are_merged_and_rounded(backend):
    inputs = make_case([1400], width=1, heads=2, kv_heads=1, dim=64, capacity=2048)
    queries, keys, values = (x.astype(jnp.bfloat16) for x in inputs[:3])
    rows = (queries, keys, values, *inputs[3:])
    with blocks.using("attention", {"programs": 12}):
        actual = verification_attention(*rows, layer=LAYER, dtype=jnp.bfloat16, backend=backend)
    assert actual.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(actual), one_query_at_a_time(*rows), atol=2**-10)


@pytest.mark.parametrize("backend", [name for name in FLOAT32 if "tpu" in name])
@pytest.mark.parametrize(("programs", "window", "bias_rows"), [thorough(6, 2000, 0), (12, 300, 3)])
def test_a_tpu_splits_the_cache(backend, programs, window, bias_rows):
    inputs = make_case(**CASES["several blocks"])
    options = narrow(inputs, window, bias_rows)
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))
    with blocks.using("attention", {"slots": 256, "programs": programs}):
        actual = attend(*inputs, **options)
    np.testing.assert_allclose(actual, one_query_at_a_time(*inputs, **options), atol=5e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_two_tpu_cores_write_and_attend_without_a_race(kv_heads):
    inputs = make_case([300, 15], width=2, heads=4, kv_heads=kv_heads, dim=64, capacity=384)
    queries, keys, values, lengths, visible = inputs
    at = (np.arange(2)[:, None], LAYER, slice(None), lengths[:, None] + np.arange(2))
    new, before = np.nan_to_num([keys[at], values[at]]), np.array([keys, values])
    before[0][at] = before[1][at] = np.nan
    options = {"layer": LAYER, "backend": "pallas-tpu"}
    cores = pltpu.InterpretParams(num_cores_or_threads=2, detect_races=True)
    with (
        pltpu.force_tpu_interpret_mode(cores),
        blocks.using("attention", {"programs": 2, "slots": 128}),
    ):
        cache = jax.block_until_ready(store(*before, lengths, *new, visible.any(axis=2), **options))
        assert not races_found()
        actual = np.asarray(verification_attention(queries, *cache, lengths, visible, **options))
    np.testing.assert_allclose(actual, one_query_at_a_time(*inputs), atol=5e-6)


@pytest.mark.parametrize(
    ("dtype", "dim", "capacity", "reason"),
    [
        ("float32", 64, 8, "would round a float32 cache"),
        ("bfloat16", 96, 8, "64, 128 or 256, not 96"),
        ("bfloat16", 64, 37, "multiple of 8, not 37"),
    ],
)
def test_mosaic_refuses_what_it_cannot_serve(dtype, dim, capacity, reason, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    backend, cache = "pallas-mosaic-gpu-interpret", dict(head_size=dim, capacity=capacity)
    assert reason in obstacle(backend, dtype=dtype, **cache)
    assert obstacle("pallas-triton", dtype=dtype, **cache) is None
    queries, keys, _, *rest = make_case([1], 1, 1, 1, dim, capacity)
    with pytest.raises(ValueError, match=reason):
        verification_attention(queries, *[jnp.asarray(keys, dtype)] * 2, *rest, backend=backend)


def test_mosaic_refuses_an_old_jax_and_other_gpus(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with pytest.raises(ValueError, match=r"needs jax 0\.11\.2"):
        verification_attention(*make_case([1], 1, 1, 1, 64, 8), backend="pallas-mosaic-gpu")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    for capability, serves in [("8.0", False), ("9.0", True), ("10.0", False)]:
        device = mock.Mock(return_value=mock.Mock(compute_capability=capability))
        monkeypatch.setattr("specjax_kernels.backends.get_default_device", device)
        assert (obstacle("pallas-mosaic-gpu") is None) == serves


def test_bad_arguments_are_named():
    inputs = make_case(lengths=[1], width=1, heads=3, kv_heads=2, dim=4, capacity=8)
    with pytest.raises(ValueError, match="3 query heads cannot share 2"):
        verification_attention(*inputs)
    with pytest.raises(ValueError, match="unknown kernel back end 'cudnn'"):
        verification_attention(*inputs, backend="cudnn")
