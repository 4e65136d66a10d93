"""A round as a transaction, for those who drive rounds from the host.

It calls the stages of `step` one at a time, on a copy of the published state. Nothing that it does
can be seen until one assignment, under a lock, makes the successor the published state.
"""

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from specjax import round as stages
from specjax.batch.compatibility import require_origin
from specjax.batch.programs import decide, in_place
from specjax.core.state import State
from specjax.decoder.decoder import Decoder
from specjax.errors import StaleGeneration
from specjax.log import RoundInfo
from specjax.persistence.commit_record import SpeculativeCommit, commits_of
from specjax.support.validation import is_list
from specjax_models.devices.forking import require_unforked

#: Where a transaction calls its hook, in order.
POINTS = ("verified", "decided", "cache_staged", "output_staged", "publishing")

Hook = Callable[[str], object]


class Phase(enum.StrEnum):
    READY = "READY"
    VERIFIED = "VERIFIED"
    DECIDED = "DECIDED"
    STAGED = "STAGED"
    PUBLISHED = "PUBLISHED"
    ABORTED = "ABORTED"


@dataclasses.dataclass(frozen=True)
class _Head:
    """A published state, and the round that gave it."""

    state: State
    generation: int
    round_id: str | None = None
    commits: tuple[SpeculativeCommit, ...] = ()


class Journal:
    """Holds a batch's published state, and the record of its rounds. Threads may share it.

    Args:
        state: From `init`, `step` or `resume`, under the same decoder.
        request_ids: A name for each row, for the records. By default "0", "1" and so on.
    """

    def __init__(
        self, decoder: Decoder, state: State, *, request_ids: Sequence[str] | None = None
    ) -> None:
        require_origin(decoder, state)
        rows = len(state.length)
        names = [str(row) for row in range(rows)] if request_ids is None else request_ids
        if not is_list(names) or len(names) != rows or len(set(map(_text, names))) != rows:
            raise ValueError(f"request_ids must be {rows} different strings, not {names!r:.60}")
        self._decoder, self._request_ids = decoder, tuple(names)
        self._head = _Head(state, int(state.generation.max()))
        self._earlier: dict[str | None, tuple[SpeculativeCommit, ...]] = {}
        self._lock = threading.Lock()

    @property
    def state(self) -> State:
        return self._head.state

    @property
    def commits(self) -> list[SpeculativeCommit]:
        """The record of every published round, oldest first."""
        with self._lock:
            rounds = self._earlier | {self._head.round_id: self._head.commits}
        return [commit for commits in rounds.values() for commit in commits]

    def begin(self, round_id: str, *, hook: Hook | None = None) -> "Transaction":
        """A transaction on the published state. It is PUBLISHED already if that round id is.

        `hook` is called with the name of each of `POINTS`, and aborts the round by raising.
        """
        require_unforked()
        with self._lock:
            return Transaction(self, _text(round_id), self._head, self._recorded(round_id), hook)

    def run(self, round_id: str, *, hook: Hook | None = None) -> list[SpeculativeCommit]:
        """Takes one transaction through all its phases."""
        return self.begin(round_id, hook=hook).verify().decide().stage().publish()

    def _recorded(self, round_id: str | None) -> tuple[SpeculativeCommit, ...] | None:
        head = self._head
        return head.commits if round_id == head.round_id else self._earlier.get(round_id)

    def _compare_and_swap(self, successor: _Head) -> tuple[SpeculativeCommit, ...]:
        with self._lock:
            head = self._head
            if (recorded := self._recorded(successor.round_id)) is not None:
                return recorded
            if head.generation != successor.generation - 1:
                raise StaleGeneration(
                    f"round {successor.round_id!r} began at generation {successor.generation - 1}, "
                    f"and round {head.round_id!r} has since published generation {head.generation}"
                )
            self._earlier[head.round_id] = head.commits
            self._head = successor
            return successor.commits


class Transaction:
    """One attempt at a round, from `Journal.begin`. Any exception leaves it ABORTED.

    A retry begins at the same counters, and so takes the same draws. Where the round id has been
    published, or no row is running, it starts as PUBLISHED and its methods dispatch nothing.

    Attributes:
        info: The round's `RoundInfo`, once it is decided.
        commits: A record for each running row, once it is staged.
    """

    def __init__(
        self,
        journal: Journal,
        round_id: str,
        head: _Head,
        recorded: tuple[SpeculativeCommit, ...] | None,
        hook: Hook | None,
    ) -> None:
        settled = recorded is not None or not head.state.running.any()
        self.round_id = round_id
        self.phase = Phase.PUBLISHED if settled else Phase.READY
        self.info: RoundInfo | None = None
        self.commits = list(recorded or ())
        self._journal, self._decoder = journal, journal._decoder
        self._start, self._state = head, head.state
        self._hook, self._lock = hook or (lambda point: None), threading.Lock()

    def verify(self) -> "Transaction":
        """Drafts, and runs the target. The slots are written to a copy of the cache."""
        if self.phase != Phase.PUBLISHED:
            with self._move(Phase.READY, Phase.VERIFIED):
                state = jax.tree.map(jnp.copy, self._state)
                state, self._draft = in_place(stages.propose)(self._decoder, state)
                verified = in_place(stages.verify)(self._decoder, state, self._draft)
                self._state, self._scores = verified
                self._reach("verified")
        return self

    def decide(self) -> "Transaction":
        if self.phase != Phase.PUBLISHED:
            with self._move(Phase.VERIFIED, Phase.DECIDED):
                decided = decide(self._decoder, self._state, self._draft, self._scores)
                self._decided, self.info = decided, decided[1]
                self._reach("decided")
        return self

    def stage(self) -> "Transaction":
        """Builds the whole successor, and validates it against the state that it follows."""
        if self.phase != Phase.PUBLISHED:
            with self._move(Phase.DECIDED, Phase.STAGED):
                decoder, decided = self._decoder, self._decided
                self._state = in_place(stages.commit_cache)(decoder, self._state, *decided)
                self._reach("cache_staged")
                state = in_place(stages.commit_output)(decoder, self._state, *decided)
                self._state = in_place(stages.prepare)(decoder, state, self._scores, *decided)
                self._reach("output_staged")
                self.commits = commits_of(
                    decoder,
                    (self._start.state, self._state),
                    (self._scores.block, *decided),
                    request_ids=self._journal._request_ids,
                    round_id=self.round_id,
                )
        return self

    def publish(self) -> list[SpeculativeCommit]:
        """Raises `StaleGeneration` if another round id was published first."""
        if self.phase != Phase.PUBLISHED:
            with self._move(Phase.STAGED, Phase.PUBLISHED):
                self._reach("publishing")
                generation = self._start.generation + 1
                head = _Head(self._state, generation, self.round_id, tuple(self.commits))
                with self._lock:
                    self._require(Phase.STAGED, Phase.PUBLISHED)
                    self.commits = list(self._journal._compare_and_swap(head))
                    self.phase = Phase.PUBLISHED
        return list(self.commits)

    def abort(self) -> None:
        """Any thread may call it. A phase that is under way then raises."""
        with self._lock:
            if self.phase == Phase.PUBLISHED:
                raise RuntimeError(f"round {self.round_id!r} is published and cannot be taken back")
            self.phase = Phase.ABORTED

    def _reach(self, point: str) -> None:
        jax.block_until_ready(self._state)  # a fault on the device surfaces here, and not later
        self._hook(point)

    def _require(self, source: Phase, destination: Phase) -> None:
        if self.phase != source:
            raise RuntimeError(
                f"round {self.round_id!r} is {self.phase}, and only a {source} round can become "
                f"{destination}"
            )

    @contextlib.contextmanager
    def _move(self, source: Phase, destination: Phase) -> Iterator[None]:
        self._require(source, destination)
        try:
            yield
        except BaseException:
            if self.phase != Phase.PUBLISHED:
                self.abort()
            raise
        with self._lock:
            if self.phase != destination:
                self._require(source, destination)
                self.phase = destination


def _text(name: str) -> str:
    if isinstance(name, str):
        return name
    raise TypeError(f"a round or request id must be a string, not {name!r:.60}")
