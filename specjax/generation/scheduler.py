"""Any number of requests through a fixed number of rows. A finished row takes the next one."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.batch.admission import Places, grow, place, vacant
from specjax.batch.prefill import Rows, capacity_for, lay_out, start
from specjax.batch.profiling import Clock, timed_step
from specjax.batch.programs import Programs
from specjax.core.state import State, Status, fault
from specjax.decoder.decoder import Decoder
from specjax.generation.result_builder import Recorder, Totals
from specjax.generation.results import Result
from specjax.log import RoundInfo
from specjax.persistence.manifest import decoder_fields, manifests_of
from specjax.round import step
from specjax.sampling.settings import Request, shapes_for
from specjax.support.validation import integer
from specjax_models.devices.mesh import to_host
from specjax_models.nn.per_device import pinned

# The cache starts with room for so many new tokens, and doubles when the text outgrows it. A large
# budget therefore costs neither memory nor a compilation until it is used.
FIRST_ROOM = 128

_LOG_ROUNDS = 256  # the loop hands its acceptance log to the host at least this often
_GROUPS = 8  # rows are read and refilled an eighth of the batch at a time, or singly
_EMPTY_ROW = Request(tokens=[0])


@dataclasses.dataclass(frozen=True)
class Update:
    """New text of the result at `index`, and the result itself once it is whole."""

    index: int
    text: str
    result: Result | None


@dataclasses.dataclass
class _Lot:
    """Prompts that have been read, and their samples that wait for a row."""

    state: State
    first: int  # the index of row 0 among the requests
    waiting: Iterator[tuple[int, int]]  # a row of `state`, and the number of a sample
    left: int
    cost: Clock


class Run:
    """Iterating decodes. With `streaming`, the loop returns to the host after every round.

    With `timing` it does so after the first, and `first_round` has the clock's seconds then.
    """

    def __init__(
        self,
        decoder: Decoder,
        requests: Sequence[Request],
        *,
        batch_size: int,
        logprobs: bool = False,
        profile: bool = False,
        streaming: bool = False,
        timing: bool = False,
    ) -> None:
        self.total = sum(request.n for request in requests)
        self._decoder, self._requests, self._shapes = decoder, requests, shapes_for(requests)
        self._size = min(integer("batch_size", batch_size, minimum=1), max(1, self.total))
        replicas = 1 if self._size == 1 else decoder.backend.placement.replicas
        self._size += -self._size % replicas  # so that they can share the rows
        self._group = max(1, self._size // _GROUPS)
        self._lot_size = self._group + -self._group % replicas
        self._logprobs, self._profile, self._streaming = logprobs, profile, streaming
        self._timing, self.first_round = timing, 0.0
        self._programs, self._totals = Programs(decoder), Totals(decoder)
        self._fields = decoder_fields(decoder)
        self._recorders: dict[int, Recorder] = {}  # by row
        self._state: State | None = None
        self._lot: _Lot | None = None
        self._read = self._placed = 0
        self._busy, self._resumed = 0.0, time.perf_counter()

    def __iter__(self) -> Iterator[Update]:
        while self._recorders or self._placed < self.total:
            self._resumed = time.perf_counter()
            with self._decoder.backend.placement.entered():
                while len(self._recorders) < self._size and self._placed < self.total:
                    self._admit()
                infos = self._advance()
                if self._timing:
                    self._timing, self.first_round = False, self.clock.seconds
                updates, failure = self._collect(infos)
            self._busy += time.perf_counter() - self._resumed
            self._resumed = 0.0
            yield from updates
            if failure:
                raise failure

    @property
    def clock(self) -> Clock:
        """The time spent decoding so far. What the caller does between updates is left out."""
        busy = self._busy + (time.perf_counter() - self._resumed if self._resumed else 0)
        compiling, stages = self._programs.compile_seconds, self._programs.seconds
        return Clock(busy - compiling, compiling, dict(stages) if self._profile else None)

    def _admit(self) -> None:
        if not self._recorders:
            self._state = None  # the cache may now shrink
        lot = self._lot = self._lot or self._read_lot()
        began = self.clock - lot.cost
        free = [row for row in range(self._size) if row not in self._recorders]
        rows = free[: min(self._group, lot.left)]
        sources, samples = zip(*(next(lot.waiting) for _ in rows), strict=True)
        if self._size == lot.left == 1 and samples == (0,):
            self._state = lot.state  # one cache is enough
        else:
            if self._state is None:
                self._state = self._programs.call(vacant, lot.state, np.zeros(self._size))
            self._resize(max(self._state.tokens.shape[1], lot.state.tokens.shape[1]))
            lot.state = self._grown(lot.state, self._state.tokens.shape[1])
            places = Places.padded(rows, sources, samples, self._group, self._size)
            self._state = self._programs.call(place, self._state, lot.state, places)

        manifests = manifests_of(self._decoder, self._fields, self._state, rows)
        for row, source, manifest in zip(rows, sources, manifests, strict=True):
            prompt = lot.first + source
            request, card = self._requests[prompt], self._decoder.target.card
            self._recorders[row] = Recorder(card, request, manifest, prompt, self._placed, began)
            self._placed += 1
        lot.left -= len(rows)
        self._lot = lot if lot.left else None

    def _read_lot(self) -> _Lot:
        first, began = self._read, self.clock
        some = self._requests[first : first + self._lot_size]
        self._read += len(some)
        longest = max(len(request.tokens) for request in some)
        capacity = capacity_for(self._decoder, longest + max(FIRST_ROOM, self._decoder.k + 1))
        rows = self._lay_out([*some, *[_EMPTY_ROW] * (self._lot_size - len(some))], capacity)
        state = self._programs.call(start, rows)
        waiting = ((row, sample) for row, request in enumerate(some) for sample in range(request.n))
        return _Lot(state, first, waiting, sum(r.n for r in some), self.clock - began)

    def _advance(self) -> RoundInfo | None:
        """Runs rounds until a group of rows has finished, and returns their logs."""
        state, decoder = self._current(), self._decoder
        status, length, prompt_length, budget = to_host(
            (state.status, state.length, state.prompt_length, state.settings.max_new_tokens)
        )
        running = status == Status.RUNNING
        if running.sum() < len(self._recorders):  # a budget of 0 needs no round
            return None
        needed = np.minimum(length + decoder.k + 1, prompt_length + budget)[running].max()
        self._resize(max(state.tokens.shape[1], capacity_for(decoder, int(needed))))
        state, self._state = self._current(), None

        if self._profile:
            self._state, info = timed_step(self._programs, state)
            return jax.tree.map(lambda x: x[None], to_host(info))
        limit = 1 if self._streaming or self._timing else _LOG_ROUNDS
        floor = max(0, running.sum() - self._group)
        self._state, infos, done = self._programs.call(
            loop, state, np.int32(limit), np.int32(floor)
        )
        rounds = int(done)
        return jax.tree.map(lambda x: x[:rounds], to_host(infos))

    def _collect(self, infos: RoundInfo | None) -> tuple[list[Update], Exception | None]:
        state = self._current()
        counts = self._decoder.drafter.counts(state.drafter)
        status, tally, counts = to_host((state.status, state.tally, counts))
        updates, failure, now = [], None, self.clock
        for row, recorder in list(self._recorders.items()):
            if status[row] >= Status.BAD_LOGITS:
                failure = fault(status[row], recorder.prompt, len(state.output()[row]))
                continue
            result, finished = None, bool(status[row] != Status.RUNNING)
            text = recorder.add(infos, row, final=finished)
            if finished:
                stats = self._totals.stats(recorder, tally, counts, row, now - recorder.began)
                del self._recorders[row]
                result = recorder.result(self._decoder, Status(status[row]), stats, self._logprobs)
            if text or result:
                updates.append(Update(recorder.index, text, result))
        return updates, failure

    def _current(self) -> State:
        assert self._state is not None
        return self._state

    def _resize(self, capacity: int) -> None:
        self._state = self._grown(self._current(), capacity)

    def _grown(self, state: State, capacity: int) -> State:
        if state.tokens.shape[1] == capacity:
            return state
        larger = self._lay_out([_EMPTY_ROW] * len(state.length), capacity)
        return grow(self._decoder, state, larger)

    def _lay_out(self, requests: Sequence[Request], capacity: int) -> Rows:
        return lay_out(self._decoder, requests, capacity, self._shapes)


def in_order(updates: Iterator[Update], early: dict[int, Result]) -> Iterator[tuple[int, Result]]:
    """Each result as soon as all before it are whole. Until then it waits in `early`."""
    due = 0
    for update in updates:
        if update.result:
            early[update.index] = update.result
        while due in early:
            yield due, early.pop(due)
            due += 1


@functools.partial(jax.jit, donate_argnames="state")
def loop(
    decoder: Decoder, state: State, limit: Int[Array, ""], floor: Int[Array, ""]
) -> tuple[State, RoundInfo, Int[Array, ""]]:
    """Steps for `limit` rounds, or until only `floor` rows run or the next round might not fit."""

    def going(carry: tuple[State, RoundInfo, Array]) -> Bool[Array, ""]:
        state, _, done = carry
        needed = state.length + jnp.minimum(decoder.k + 1, state.remaining + decoder.extent.spare)
        needed = jnp.where(state.running, needed, 0)
        return (
            (state.running.sum() > floor) & (needed <= state.tokens.shape[1]).all() & (done < limit)
        )

    def advance(carry: tuple[State, RoundInfo, Array]) -> tuple[State, RoundInfo, Array]:
        state, infos, done = carry
        state, info = step(decoder, state)
        return state, jax.tree.map(lambda log, new: log.at[done].set(new), infos, info), done + 1

    rounds = min(_LOG_ROUNDS, state.tokens.shape[1])
    _, one = jax.eval_shape(step, decoder, state)
    infos = jax.tree.map(lambda like: jnp.zeros((rounds, *like.shape), like.dtype), one)
    state, infos, done = lax.while_loop(going, advance, (state, infos, jnp.int32(0)))
    return pinned(state, decoder.backend.placement), infos, done
