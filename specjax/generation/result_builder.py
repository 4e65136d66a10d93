"""Building a result on the host, from the logs of the rounds that its row ran."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from specjax.batch.profiling import Clock
from specjax.core.state import Status, Tally
from specjax.decoder.decoder import Decoder
from specjax.generation.results import Result, Stats
from specjax.generation.text_buffer import Text
from specjax.log import RoundInfo
from specjax.persistence.manifest import Manifest
from specjax.sampling.settings import Request
from specjax.trace import Trace
from specjax.trace.records import TraceWriter
from specjax_models import Card
from specjax_models.contract.versions import version_of


class Recorder:
    """One sample: of the request at `prompt`, and at `index` among the results."""

    def __init__(
        self,
        card: Card,
        request: Request,
        manifest: Manifest,
        prompt: int,
        index: int,
        began: Clock,
    ) -> None:
        self.request, self.prompt, self.index, self.began = request, prompt, index, began
        self.tokens: list[int] = []
        self.trace = TraceWriter(card.tokenizer, len(request.tokens))
        ends = (*card.eos_ids, *(request.stop_token_ids or ()))
        self._text = Text(card.tokenizer, request.stops, ends, not request.continues_text)
        self._card, self._manifest = card, dataclasses.replace(manifest, seed=request.seed)
        self._pieces: list[str] = []
        self._logprobs: tuple[list[float], list[float]] = ([], [])

    def add(self, infos: RoundInfo | None, row: int, *, final: bool) -> str:
        """`infos` holds NumPy arrays of [rounds, batch, ...]. Returns the text that is now sure."""
        new = []
        if infos is not None:
            published = infos.tokens[:, row] >= 0
            new = infos.tokens[:, row][published].tolist()
            columns = infos.logprobs, infos.sampling_logprobs
            for values, column in zip(self._logprobs, columns, strict=True):
                values += column[:, row][published].tolist()
            self.trace.add(infos, row)
        self.tokens += new
        self._pieces.append(self._text.add(new, final=final))
        return self._pieces[-1]

    def result(self, decoder: Decoder, status: Status, stats: Stats, logprobs: bool) -> Result:
        return Result(
            text="".join(self._pieces),
            tokens=self.tokens,
            finish_reason="stop" if status == Status.STOP else "length",
            stop_reason=self._stop_reason() if status == Status.STOP else None,
            exact=decoder.rule.exact,
            drafter=decoder.drafter.label(self.request.temperature == 0),
            version=version_of(decoder.target),
            logprobs=self._logprobs[0] if logprobs else None,
            sampling_logprobs=self._logprobs[1] if logprobs else None,
            stats=stats,
            trace=Trace(tuple(self.trace.rounds)),
            manifest=self._manifest,
        )

    def _stop_reason(self) -> str | int:
        """Returns the stop string, or else the last token's id. An EOS is always its id."""
        last = self.tokens[-1]
        name = self._card.tokenizer.token_bytes(last)
        is_named = name in self.request.stops and not self._card.tokenizer.spell(last)
        if is_named and last not in self._card.eos_ids:
            return name.decode()
        return self._text.stop_found or last


@dataclasses.dataclass(frozen=True)
class Totals:
    """A decoder's statistics."""

    decoder: Decoder

    def stats(
        self, recorder: Recorder, tally: Tally, counts: Mapping[str, Any], row: int, spent: Clock
    ) -> Stats:
        tokens, rounds = len(recorder.tokens), len(recorder.trace.rounds)
        proposed, probes = int(tally.proposed[row]), int(tally.probes[row])
        accepted, tested = (np.asarray(x[row]).tolist() for x in (tally.accepted, tally.tested))
        shares = [a / n if n else None for a, n in zip(accepted, tested, strict=True)]
        unfed = self.decoder.layout.retained if tokens else 0  # the last token's pass never runs
        return Stats(
            new_tokens=tokens,
            rounds=rounds,
            proposed=proposed,
            probes=probes,
            accepted=sum(accepted),
            acceptance_by_position=shares[: min(recorder.request.k, self.decoder.extent.depth)],
            drafter_counts={name: int(count[row]) for name, count in counts.items()},
            provisional_kv_bytes=self._slot_bytes * (proposed + probes + rounds - unfed),
            committed_kv_bytes=self._slot_bytes * (tokens - unfed),
            seconds=spent.seconds,
            compile_seconds=spent.compile_seconds,
            profile=spent.profile,
        )

    @functools.cached_property
    def _slot_bytes(self) -> int:
        """By how much a row's cache grows with one more slot."""

        def size(capacity: int) -> int:
            cache = jax.eval_shape(functools.partial(self.decoder.target.empty_cache, 1, capacity))
            return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))

        return size(2) - size(1)
