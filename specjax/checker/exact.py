"""The exact check: the enumerated law against the target's, in float64."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

import jax
import numpy as np

from specjax.checker.enumeration import enumerate_laws
from specjax.checker.harness import Harness
from specjax.checker.reference import Reference, distance, smallest
from specjax.checker.report import TOLERANCE, Finding
from specjax.checker.scripted_streams import NotEnumerable, ScriptedChance
from specjax.core.randomness import Purpose

FLOAT32_TOLERANCE = 1e-6

_OWED = {
    Purpose.ACCEPTANCE: "Decision.draws must count every draw that had a say",
    Purpose.TERMINAL: "a rule may take draw 0 alone, unless Decision.terminal_draws counts more",
}


def check_exact(harness: Harness) -> Finding:
    """The harness's step is known to run with 32-bit types."""
    harness = dataclasses.replace(harness, decoder=jax.device_get(harness.decoder))
    try:
        try:
            with in_float64():
                finding = _compare(harness, TOLERANCE)
                if finding.status == "passed" or not _narrows(harness):
                    return finding
                cause = "the code casts to float32; keep the type of the logits"
        except TypeError as error:
            detail = " ".join(str(error).split()).partition(" For simplicity")[0]
            cause = (
                f"the code fails with 64-bit types, where argmax and sum give int64: {detail:.400}"
            )
        with _on_cpu():
            finding = _compare(dataclasses.replace(harness), FLOAT32_TOLERANCE)
        return dataclasses.replace(finding, summary=f"{finding.summary}. In float32, as {cause}")
    except NotEnumerable as error:
        return harness.finding("exact", None, f"cannot be enumerated: {error}")


def _compare(harness: Harness, tolerance: float) -> Finding:
    found, horizon = enumerate_laws(harness), max(r.max_new_tokens for r in harness.requests)
    by_request = [
        Reference(harness.decoder, request, horizon).events(law)
        for request, law in zip(harness.requests, found.laws, strict=True)
    ]
    events, distances = list(itertools.chain(*by_request)), list(map(distance, by_request))
    worst, k = max(event.error for event in events), max(r.k for r in harness.requests)
    summary = (
        f"largest error {worst:.1e} (tolerance {tolerance:.0e}) over {found.outcomes:,} outcomes: "
        f"every text of up to {horizon} tokens, with k up to {k}"
    )
    if worst > tolerance:
        summary += (
            f". The law of whole texts is {distances[0]:.3g} from the target's in total variation "
            f"for the main request, and {max(distances):.3g} at most"
        )
    leaks = [purpose for purpose, leak in found.leaks.items() if leak > tolerance]
    for purpose in leaks:
        summary += (
            f". A round depends on {purpose.name.lower()} draws that the next one takes again: "
            f"{_OWED[purpose]}, and rows must not read each other"
        )
    return harness.finding(
        "exact",
        worst <= tolerance and not leaks,
        summary,
        figures={"error": worst, "tolerance": tolerance, "outcomes": found.outcomes}
        | {"total_variation": distances[0], "largest_total_variation": max(distances)},
        counterexample=smallest([event for event in events if event.error > tolerance]),
    )


def _narrows(harness: Harness) -> bool:
    """Whether the round rounds any float64 array to float32."""
    script = ScriptedChance(np.zeros((len(harness.requests), len(Purpose), 1)))
    program = (
        jax.jit(harness.step).lower(harness.decoder.replace(chance=script), harness.first).as_text()
    )
    return re.search(r"convert .*xf64>\) -> tensor<\S*xf32>", program) is not None


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    with jax.enable_x64(True), _on_cpu():
        yield


def _on_cpu() -> contextlib.AbstractContextManager[object]:
    """Where JAX has a CPU, since a TPU has no float64."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return contextlib.nullcontext()
