"""This module times each stage of a round at every k, whatever the rounds accept."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

import numpy as np

from specjax.batch.planning import FIRST_ROOM
from specjax.batch.prefill import capacity_for, lay_out, start
from specjax.batch.profiling import Profile, timed_step
from specjax.batch.programs import Programs, program_of
from specjax.core import State, Status
from specjax.decoder.decoder import Decoder, checked_target
from specjax.drafters.by_name import DraftLike
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords
from specjax.inputs.prompts import Prompt
from specjax.inputs.requests import make_requests
from specjax.ledger.costs import Costs
from specjax.round import Stage
from specjax.rules import AcceptanceRule
from specjax.sampling.settings import Request, shapes_for
from specjax.support.console import bar
from specjax.support.validation import MAX_K, integer
from specjax_models import Model

_ROUNDS = 6  # that are timed after each prefill


def measure_costs(
    target: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    draft: DraftLike,
    k: int = 8,
    rule: str | AcceptanceRule = "token",
    temperature: float = 0.0,
    batch_size: int = 1,
    repeats: int = 5,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    progress: bool = True,
    **sampling: Unpack[Sampling],
) -> Costs:
    """Returns the seconds that a chain's stages take on this machine, at each k from 0 to `k`.

    The values of k take turns, for a few rounds each, on `repeats` batches whose prompts range from
    short to long. Compilation is left out, and so is the host's dispatch of each stage, which the
    device loop of `generate` never pays. The other keywords are those of `generate`.
    """
    k, size = (
        integer("k", k, minimum=1, maximum=MAX_K),
        integer("batch_size", batch_size, minimum=1),
    )
    if draft is None:
        raise ValueError("measuring costs needs a draft")
    options = {"k": k, "max_new_tokens": (_ROUNDS + 1) * (k + 1), "temperature": temperature}
    options |= checked_keywords("measure_costs", sampling)
    template = ChatOptions(chat, chat_template_kwargs, tools)
    requests = make_requests(checked_target(target).card, prompts, options, chat=template)
    batches = list(_batches(requests, size, integer("repeats", repeats, minimum=1)))
    decoders = [Decoder(target, draft=draft, k=each, rule=rule) for each in range(k + 1)]
    turns = [(batch, each) for batch in batches for each in range(k + 1)]
    found = collections.defaultdict(list)
    with bar("timing", len(turns), show=progress) as advance, target.backend.placement.entered():
        for done, (batch, each) in enumerate(turns, 1):
            found[each].append(_time(decoders[each], batch))
            advance(done, "")
    times = np.array(list(found.values()))
    _, drafts, verify, state = np.median(times, axis=1).T
    plain, own = times[0, :, 0].mean(), np.median(times[1:, :, 0], axis=0).mean()
    prefill = [plain, *[own] * k]  # the prefill is the same work at each k from 1 on
    return Costs(draft=drafts, verify=verify, state=state, prefill=prefill)


def _batches(requests: Sequence[Request], size: int, count: int) -> Iterator[list[Request]]:
    """Returns `count` batches of `size` requests, spread evenly over the prompts' lengths."""
    if not requests:
        raise ValueError("measuring costs needs at least one prompt")
    ordered = sorted(requests, key=lambda request: len(request.tokens))
    places = ((2 * i + 1) * len(ordered) // (2 * size * count) for i in range(size * count))
    picked = [ordered[place] for place in places]
    return (picked[first::count] for first in range(count))


def _time(decoder: Decoder, batch: Sequence[Request]) -> list[float]:
    """Returns the seconds of the prefill, and the medians of a round's draft, verify and state."""
    longest = max(len(r.tokens) + max(FIRST_ROOM, r.max_new_tokens) for r in batch)
    rows = lay_out(decoder, batch, capacity_for(decoder, longest), shapes_for(batch))
    programs, rounds = Programs(decoder), []
    state = programs.call(start, rows)
    prefill = programs.seconds["start"]
    for _ in range(_ROUNDS):
        programs.seconds.clear()
        state, _ = timed_step(
            programs, programs.call(program_of(Stage(_keep_running, ("state",), ("state",))), state)
        )
        dispatch = programs.seconds.pop(_keep_running.__name__)
        spent = Profile.of({name: max(t - dispatch, 0) for name, t in programs.seconds.items()})
        rounds.append([spent.draft, max(spent.verify, 1e-9), spent.state])
    return [prefill, *np.median(rounds, axis=0)]


def _keep_running(decoder: Decoder, state: State) -> State:
    """Marks every row as running, so that rounds can be timed past the end of its text.

    That takes no time on the device, so the time of this call is the host's dispatch.
    """
    return state.replace(status=0 * state.status + np.int32(Status.RUNNING))
