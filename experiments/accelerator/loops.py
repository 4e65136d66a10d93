"""These jobs time the loop that `generate` runs, on random weights, against the roofline."""

import gzip
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import specjax as sj
from accelerator.jobs import Record, Setup, Turn
from accelerator.weights import drawn
from specjax.batch.loop import AcceptanceLog, compiler_options, loop
from specjax.benchmark.model_shapes import model_shapes

_SAMPLES, _WARM_UP, _PROFILED = 3, 2, 3  # timed calls; and rounds


def time_loop(
    setup: Setup,
    turn: Turn,
    *,
    role: str = "target",
    batch: int = 1,
    k: int | None = 0,
    top_p: float | None = None,
    quantize: str | None = None,
    capture: bool = False,
    keep: bool = False,
) -> Iterator[Record]:
    """Yields the time of one round. It compiles from shapes, and has weights only in its turn.

    Args:
        role: The model that decodes.
        k: The drafts in a round. 0 is plain decoding, and None the default controller.
        top_p: If it is given, tokens are sampled at temperature 1. Otherwise they are greedy.
        capture: Whether loops are captured in CUDA graphs.
        keep: Whether to keep the compiled program's text and a profile.
    """
    os.environ["SPECJAX_CAPTURE_LOOPS"] = str(int(capture))
    how = {"quantize": quantize or setup.quantize, "backend": setup.model_backend}
    roles = [role] if k == 0 else [role, "draft"]
    shapes = [model_shapes(setup.config(each), **how) for each in roles]
    context, rounds = setup.context(batch), 2 if setup.tiny else 32 if batch == 1 else 8
    prompts = np.random.default_rng(0).integers(shapes[0].card.vocab_size, size=(batch, context))

    def decoder_of(target: sj.Model, draft: sj.Model | None = None) -> sj.Decoder:
        return sj.Decoder(target) if draft is None else sj.Decoder(target, draft=draft, k=k)

    def first_state(decoder: sj.Decoder) -> sj.State:
        budget = (decoder.k + 1) * (_WARM_UP + _SAMPLES * rounds + _PROFILED + 1)
        sampling = {"temperature": 1.0, "top_p": top_p} if top_p else {}
        key = jax.random.key(0)
        return sj.init(decoder, prompts.tolist(), key, max_new_tokens=budget, **sampling)

    began, decoder = time.perf_counter(), decoder_of(*shapes)
    start = jax.jit(first_state).trace(decoder)
    with ThreadPoolExecutor(1) as beside:
        prefill = beside.submit(start.lower().compile)
        lowered = loop.lower(decoder, start.out_info, AcceptanceLog(), np.int32(0), np.int32(0))
        program = lowered.compile(compiler_options(decoder.backend))
    compile_seconds = time.perf_counter() - began
    name = "plain" if k == 0 else "drafted"
    if keep:
        text = gzip.compress(program.as_text().encode(), compresslevel=6)
        Path(setup.files, f"{name}.hlo.txt.gz").write_bytes(text)
    turn()

    decoder = decoder_of(*(drawn(each, seed) for seed, each in enumerate(shapes)))
    state = jax.block_until_ready(prefill.result()(decoder))

    def advance(count: int) -> float:
        nonlocal state
        began = time.perf_counter()
        arguments = (decoder, state, AcceptanceLog(), np.int32(count), np.int32(0))
        state, _, done = jax.block_until_ready(program(*arguments))
        seconds = time.perf_counter() - began
        if int(done) != count or not np.all(state.running):
            raise RuntimeError(
                f"a row stopped, with status {np.max(state.status)}: nothing is timed"
            )
        return seconds / count

    advance(_WARM_UP)
    length, proposed = np.mean(np.array(state.length)), np.mean(np.array(state.tally.proposed))
    times = [advance(rounds) for _ in range(_SAMPLES)]
    published = float(np.mean(np.array(state.length)) - length)
    drafts = float(np.mean(np.array(state.tally.proposed)) - proposed) / (_SAMPLES * rounds)
    slots, seconds = float(length) + published / 2, statistics.median(times)
    passes = [(shapes[0], 1 + drafts, 1), *((each, 1, drafts) for each in shapes[1:])]
    floor = sum(n * pass_floor(m, setup.machine, batch, width, slots) for m, width, n in passes)
    yield {
        "name": "a round",
        "status": "timed",
        "role": role,
        "backend": decoder.backend.name,
        "batch": batch,
        "k": k,
        "top_p": top_p,
        "quantize": how["quantize"],
        "capture": capture,
        "context": slots,
        "capacity": state.tokens.shape[1],
        "drafts_per_round": drafts,
        "tokens_per_round": published / (_SAMPLES * rounds),
        "seconds": seconds,
        "samples": times,
        "floor_seconds": floor,
        "share_of_roofline": floor / seconds,
        "compile_seconds": compile_seconds,
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }
    if keep:
        _profile(lambda: advance(_PROFILED), Path(setup.files, f"{name}.trace.json.gz"))


def pass_floor(model: sj.Model, machine: Record, batch: int, width: float, slots: float) -> float:
    """Returns the least seconds for one pass: those of its bytes, or of its products if more.

    The bytes are the `slots` of each row's cache, at two bytes a number, and all weights except an
    untied embedding table, of which a pass reads only a few rows, and experts that no token chose.
    """
    config = model.card.config
    work = model.work(batch * width)
    work = work if config["tie_word_embeddings"] else work.sparing(model.embedding)
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    cache = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 2
    size, operations = work.size + batch * slots * cache, 2 * batch * width * work.weights
    return max(size / machine["bytes_per_second"], operations / machine["flops_per_second"])


def _profile(run: Callable[[], object], path: Path) -> None:
    """Writes a trace of `run`, which Perfetto opens."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            run()
        shutil.copy(next(Path(folder).rglob("perfetto_trace.json.gz")), path)
