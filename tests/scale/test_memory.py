"""Memory, compilations and prefill at Llama-3-8B's shapes, as compiled for an H100."""

import functools
import re

import jax
import numpy as np
import pytest

from specjax.batch.loop import AcceptanceLog, TokenLogprobs, compiler_options, loop
from specjax.batch.planning import Planner
from specjax.batch.prefill import lay_out, start
from specjax.sampling.settings import Request
from tests.scale import count
from tests.scale.count import Case, compile_for_h100
from tests.support.chips import devices_of
from tests.support.memory import compiled_peaks

pytestmark = pytest.mark.gpu_compile

H100_BYTES = 80 * 10**9


def requests_of(prompts, length, budget, **fields):
    return [Request([1] * length, max_new_tokens=budget, temperature=1.0, **fields)] * prompts


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(("prompts", "n"), [(64, 4), (64, 1), (8, 8)], ids=str)
def test_a_rollout_holds_its_cache_once(prompts, n):
    """A cache grows with the layers and a pass's own arrays do not, so 32 layers do better."""
    decoder, requests = Case(layers=4).decoder, requests_of(prompts, 1024, 7168, n=n)
    planner = Planner(decoder, requests, 64, H100_BYTES, width=8192)
    (batch,) = planner.plan()
    state, peaks = compiled_peaks(decoder, planner, batch.shape, TokenLogprobs(), compile_for_h100)
    cache = 64 * 8192 * 4 * 2 * 8 * 128 * 2  # rows, slots, layers, K and V, heads, bfloat16
    assert batch.shape.rows == 64 and cache < state < max(peaks.values()) < 1.2 * cache
    planned = planner.footprint(batch.shape)
    assert 1 <= (planned.peak - planned.weights) / max(peaks.values()) < 1.15


def test_4000_new_tokens_need_one_loop():
    """A program is compiled for each shape. tests/generation/test_memory.py counts a real run's."""
    requests = [*requests_of(20, 30, 4000, k=8), *requests_of(1, 3000, 4000, k=8)]
    planner = Planner(Case(draft=True).decoder, requests, 8, H100_BYTES)
    (batch,) = planner.plan()
    assert batch.is_reserved and (batch.shape.rows, batch.shape.grown_from) == (8, 0)
    assert batch.shape.capacity >= 7000


@pytest.mark.parametrize(("rows", "tokens"), [(1, {512, 128}), (4, {2048, 128}), (64, {2048})])
def test_a_prefill_multiplies_about_2048_tokens_a_pass(rows, tokens):
    decoder = Case(layers=2).decoder
    traced = start.trace(decoder, lay_out(decoder, requests_of(rows, 9, 1), 4096, {}))
    gated = re.findall(r"f32\[([\d,]+),28672\] = dot_general", str(traced.jaxpr))
    assert {int(np.prod(list(map(int, sizes.split(","))))) for sizes in gated} == tokens


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(("captures", "draft"), [(True, False), (False, False), (True, True)])
def test_the_switch_puts_the_loop_into_a_command_buffer(captures, draft, monkeypatch, tmp_path):
    # The XLA of jax 0.11 captures no loop unless it knows that the driver is recent.
    monkeypatch.setattr(count, "devices_of", functools.partial(devices_of, cuda=13))
    monkeypatch.setenv("SPECJAX_CAPTURE_LOOPS", str(int(captures)))
    case = Case(layers=2, draft=draft, k=2)
    decoder = case.decoder
    state = jax.eval_shape(start, decoder, case.rows(decoder))
    options = compiler_options(decoder.backend) | {"xla_dump_to": str(tmp_path)}
    arguments = (decoder, state, AcceptanceLog(), np.int32(0), np.int32(0))
    compile_for_h100(loop, *arguments, options=options)
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    outermost = re.findall(r"^\d+: (k\w+)", dump.read_text(), re.MULTILINE)
    assert ("kWhile" not in outermost) == captures and "kCommandBuffer" in outermost
