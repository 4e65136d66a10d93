"""The exact check: the enumerated law against the target's, in float64."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from specjax.checker.bench import Bench
from specjax.checker.enumeration import enumerate_laws
from specjax.checker.reference import Reference, smallest
from specjax.checker.report import Finding
from specjax.checker.script import NotEnumerable
from specjax.randomness import Purpose

TOLERANCE = 1e-12
_FLOAT32_ROUNDING = 1e-6

_OWED = {
    Purpose.PROPOSAL: "a drafter may take draws 0 to k - 1",
    Purpose.ACCEPTANCE: "Decision.draws must count every draw that had a say",
    Purpose.TERMINAL: "a rule may take draw 0 alone",
}


def check_exact(bench: Bench) -> Finding:
    """The bench's step is known to run with 32-bit types."""
    bench = dataclasses.replace(bench, decoder=jax.device_get(bench.decoder))
    horizon = max(request.max_new_tokens for request in bench.requests)
    with in_float64():
        try:
            found = enumerate_laws(bench)
            events = [
                event
                for request, law in zip(bench.requests, found.laws, strict=True)
                for event in Reference(bench.decoder, request, horizon).events(law)
            ]
        except NotEnumerable as error:
            return bench.finding("exact", None, f"cannot be enumerated: {error}")
        except TypeError as error:
            cause = str(error).partition("\n")[0]
            return bench.finding("exact", None, f"the code does not run in float64: {cause:.200}")

    worst, k = max(event.error for event in events), max(r.k for r in bench.requests)
    summary = (
        f"largest error {worst:.1e} (tolerance {TOLERANCE:.0e}) over {found.outcomes:,} outcomes: "
        f"every text of up to {horizon} tokens, with k up to {k}"
    )
    if TOLERANCE < worst < _FLOAT32_ROUNDING:
        summary += ". An error so small suggests a cast to float32: keep the type of the logits"
    leaks = [purpose for purpose, leak in found.leaks.items() if leak > TOLERANCE]
    for purpose in leaks:
        summary += (
            f". A round depends on {purpose.name.lower()} draws that the next one takes again: "
            f"{_OWED[purpose]}"
        )
    return bench.finding(
        "exact",
        worst <= TOLERANCE and not leaks,
        summary,
        figures={"error": worst, "outcomes": found.outcomes},
        counterexample=smallest([event for event in events if event.error > TOLERANCE]),
    )


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """On the CPU where JAX has one, since a TPU has no float64."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = None
    with jax.enable_x64(True), jax.default_device(device):
        yield
