"""Counts compilations, in a way that does not depend on what the process did before."""

import contextlib
import itertools
import math
from unittest import mock

import jax

from specjax.support import jit_memory

_test = jax.make_user_context(0)  # part of the key under which `jax.jit` keeps its traces
_numbers = itertools.count(1)


@contextlib.contextmanager
def own_programs():
    """Inside it, no earlier program is reused and no new one is dropped. It gives `compilations`.

    `make_room` drops all programs once the process holds many, which may fall between a test's
    warm-up and its count. So room is made first, and then never.
    """
    jit_memory.make_room()
    with mock.patch.object(jit_memory, "_FULL", math.inf), _test(next(_numbers)):
        yield _compilations


@contextlib.contextmanager
def _compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
