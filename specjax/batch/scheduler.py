"""This module runs any number of requests through a fixed number of rows, refilling them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from specjax.batch.admission import Places, first_rows, grow, place
from specjax.batch.loop import Record, loop
from specjax.batch.prefill import capacity_for, lay_out, start
from specjax.batch.programs import Clock, Programs
from specjax.core.state import Status, fault
from specjax.decoder.decoder import Decoder
from specjax.sampling.settings import Request, shapes_for
from specjax.support.validation import integer
from specjax_models import to_host

# The cache starts with room for so many new tokens, and doubles when the text outgrows it. A large
# budget therefore costs neither memory nor a compilation until it is used.
FIRST_ROOM = 128

_GROUPS = 8  # rows are prefilled and refilled an eighth of the batch at a time, or singly


class Scheduler:
    """A `Scheduler` keeps a batch's rows busy until every sample of every request has finished.

    Samples are numbered in the order of their requests, and those of one request share its prefill.
    A caller repeats `admit`, `run` and `release` for as long as `is_busy`.

    Args:
        batch_size: The most rows in flight.
        capacity: The slots of each row, if they are to be fixed, as for `rollout`. That asks for
            throughput and not for early results, so prompts are then prefilled a whole batch at a
            time. By default the capacity grows as the texts do.

    Attributes:
        total: The number of samples.
        samples: The number of the sample in each row, or `total` if the row is free.
        state: The rows, or None before the first call of `admit` and after a fault.
    """

    def __init__(
        self,
        decoder: Decoder,
        requests: Sequence[Request],
        batch_size: int,
        capacity: int | None = None,
    ) -> None:
        self.programs, self._decoder, self._requests = Programs(decoder), decoder, requests
        self._capacity, self._shapes = capacity, shapes_for(requests)
        self._first_samples = np.cumsum([0, *(request.n for request in requests)])
        self.total = int(self._first_samples[-1])

        size = min(integer("batch_size", batch_size, minimum=1), max(1, self.total))
        replicas = 1 if size == 1 else decoder.backend.placement.replicas
        size += -size % replicas  # so that the replicas can share the rows
        self.samples = np.full(size, self.total)
        self.state: Any = None
        prompts = self._group = max(1, size // _GROUPS)
        if capacity is not None:
            prompts = min(len(requests), math.ceil(size / min(request.n for request in requests)))
        self._prefill_rows = prompts + -prompts % replicas

        self._admitted = 0  # samples
        self._prefilled = range(0)  # the prompts that `_waiting` holds
        self._waiting: Any = None  # their state, for as long as some of their samples wait
        self._prefill_time = self.programs.clock
        self._fault: tuple[int, int, int] | None = None  # the arguments of `fault`

    @property
    def is_busy(self) -> bool:
        """Returns whether any sample is still waiting or running."""
        return self._admitted < self.total or bool((self.samples < self.total).any())

    @property
    def can_admit(self) -> bool:
        """Returns whether a sample is waiting and a row is free."""
        return self._admitted < self.total and bool((self.samples == self.total).any())

    def prompt_of(self, samples: Any) -> Any:
        """Returns the index of the request that a sample belongs to, or an array of those."""
        return np.searchsorted(self._first_samples, samples, side="right") - 1

    def admit(self) -> tuple[Int[np.ndarray, " rows"], Clock]:
        """Puts the next group of samples into free rows, prefilling their prompts if need be.

        Returns:
            The rows, and the time that they have cost. It includes their prefill, even if earlier
            samples shared that.
        """
        free, size = np.flatnonzero(self.samples == self.total), len(self.samples)
        if is_empty := len(free) == size:
            self.state = None  # which frees its caches, and lets the capacity shrink
        if self._waiting is None:
            self._prefill()
        began = self.programs.clock - self._prefill_time
        first, last = self._first_samples[[self._prefilled.start, self._prefilled.stop]]
        rows = free[: min(size if is_empty else self._group, last - self._admitted)]
        self.samples[rows] = samples = self._admitted + np.arange(len(rows))
        self._admitted += len(rows)
        prompts = self.prompt_of(samples)
        sources, numbers = prompts - self._prefilled.start, samples - self._first_samples[prompts]

        has_one_row_each = len(rows) == len(self._prefilled) == last - first
        if not is_empty:
            self.state = grow(self._decoder, self.state, self._waiting.tokens.shape[1])
            self._waiting = grow(self._decoder, self._waiting, self.state.tokens.shape[1])
            places = Places.padded(rows, sources, numbers, self._group, size)
            self.state = self.programs.call(place, self.state, self._waiting, places)
        elif has_one_row_each and self._prefill_rows == size:
            self.state = self._waiting  # it is laid out as the batch is, so no cache is copied
        else:
            places = Places.padded(rows, sources, numbers, size, size)
            self.state = self.programs.call(first_rows, self._waiting, places)
        if self._admitted == last:
            self._waiting = None
        return rows, self.programs.clock - began

    def ready_round(self) -> bool:
        """Grows the capacity so that the next round fits, and returns whether one should run.

        None should while a result is waiting to be released, as one with a budget of 0 is.
        """
        s, decoder = self.state, self._decoder
        status, length, prompt_length, budget = to_host(
            (s.status, s.length, s.prompt_length, s.settings.max_new_tokens)
        )
        running = status == Status.RUNNING
        if self._capacity is not None:
            return bool(running.any())
        if running.sum() < (self.samples < self.total).sum():
            return False
        needed = np.minimum(length + decoder.k + 1, prompt_length + budget)[running].max()
        self.state = grow(decoder, s, capacity_for(decoder, int(needed)))
        return True

    def run(self, record: Record, limit: int) -> tuple[Any, int]:
        """Runs rounds on the device until a group of rows has finished, or `limit` is reached.

        Returns:
            The record's buffers and the number of rounds, or None and 0 if no round was needed.
        """
        if not self.ready_round():
            return None, 0
        is_last_batch = self._capacity is not None and self._admitted == self.total
        floor = 0 if is_last_batch else max(0, (self.samples < self.total).sum() - self._group)
        arguments = (self.state, record, np.int32(limit), np.int32(floor))
        self.state, buffers, rounds = self.programs.call(loop, *arguments)
        return buffers, int(rounds)

    def release(self) -> Int[np.ndarray, " batch"]:
        """Frees the rows that have finished, and returns each row's `Status`.

        A row that met a fault is not freed, and `raise_on_fault` reports it.
        """
        status = to_host(self.state.status)
        self.samples[(status == Status.STOP) | (status == Status.LENGTH)] = self.total
        if (faulty := np.flatnonzero(status >= Status.BAD_LOGITS)).size:
            row = faulty[self.samples[faulty].argmin()]
            published = len(self.state.output()[row])
            self._fault = status[row], self.prompt_of(self.samples[row]), published
        return status

    def raise_on_fault(self) -> None:
        """Raises the error of the first sample that could not go on, if `release` has found one."""
        if self._fault:
            self.state = self._waiting = None  # or the traceback would keep the caches alive
            raise fault(*self._fault)

    def _prefill(self) -> None:
        """Reads the next prompts into a state of their own, from which their samples are copied."""
        first, before, decoder = self._prefilled.stop, self.programs.clock, self._decoder
        some = list(self._requests[first : first + self._prefill_rows])
        self._prefilled = range(first, first + len(some))
        longest = max(len(request.tokens) for request in some) + max(FIRST_ROOM, decoder.k + 1)
        some += [Request([0])] * (self._prefill_rows - len(some))
        rows = lay_out(
            decoder, some, self._capacity or capacity_for(decoder, longest), self._shapes
        )
        self._waiting = self.programs.call(start, rows)
        self._prefill_time = self.programs.clock - before
