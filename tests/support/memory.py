"""This module asks XLA what the real programs of a batch take, to compare with the plan."""

import jax
import numpy as np

from specjax.batch.admission import Places, first_rows, place
from specjax.batch.loop import loop
from specjax.batch.prefill import lay_out, start
from specjax.sampling.settings import Request


def compile_here(function, *arguments):
    return function.lower(*arguments).compile()


def compiled_peaks(decoder, planner, shape, record, compile_=compile_here):
    """Returns the bytes of the rows' state, and those in use on a device during each program.

    Neither counts the weights. A program is charged for every state that may be alive beside it.
    """

    def run(function, *arguments):
        program = compile_(function, decoder, *arguments)
        memory = program.memory_analysis()
        results = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            program.out_info,
            program.output_shardings,
        )
        made = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return results, made, memory.temp_size_in_bytes

    def nowhere(count):
        return Places.padded([], [], [], count, shape.rows)

    prompts = [Request([0])] * shape.prefill_rows
    rows = lay_out(decoder, prompts, shape.capacity, planner.shapes, planner.tariff)
    state, held, reading = run(start, rows)
    own, peaks = held, {}
    if shape.group:
        waiting = state
        state, own, temporaries = run(first_rows, waiting, nowhere(shape.rows))
        held += own
        peaks["first_rows"] = held + temporaries
        peaks["place"] = held + sum(run(place, state, waiting, nowhere(shape.group))[1:])
    peaks["start"] = held + reading
    peaks["loop"] = held + sum(run(loop, state, record, np.int32(0), np.int32(0))[1:])
    return own, peaks
