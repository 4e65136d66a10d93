"""Samples as padded device arrays, for those who train on them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.batch.admission import samples_of
from specjax.batch.prefill import Rows, lay_out, start
from specjax.batch.programs import Programs
from specjax.core.processor import LogitsProcessor
from specjax.core.state import State, Status, fault
from specjax.decoder.decoder import Decoder
from specjax.decoder.method import KLike, TreeLike
from specjax.drafters.by_name import DraftLike
from specjax.generation.api import prepare
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords
from specjax.inputs.prompts import Prompt
from specjax.round import step
from specjax.rules import AcceptanceRule
from specjax.sampling.settings import Request, shapes_for
from specjax.support.validation import integer
from specjax_models import Card, Model
from specjax_models.contract.versions import Version, read_stamp, stamp_of
from specjax_models.devices.mesh import to_host
from specjax_models.nn.per_device import pinned

WIDTH_STEP = 32

_Logprobs = Float[Array, "2 batch width"]


class Rollouts(struct.PyTreeNode):
    """One sample a row, prompt by prompt. It is a pytree, in which the version is a leaf.

    Attributes:
        tokens: The prompt and then the output, up to `length`, and then 0.
        mask: True at the output, the EOS included.
        logprobs: Of the token in the same place, under the target's raw logits; 0 off the mask.
        sampling_logprobs: The same under the distribution that it was drawn from.
        stopped: Whether a stop ended the text, and not the budget or the context.
        rounds: The target's passes, the prompt's aside.
        proposed: The drafts that were verified.
        tested: Those that followed only accepted ones, counting one for each depth of a tree.
        accepted: Those that were published.
        stamp: The target's version if that is an integer, and otherwise negative.
        exact: Whether the rule claims to keep the target's distribution.
        card: The target's.
    """

    tokens: Int[Array, "batch width"]
    mask: Bool[Array, "batch width"]
    logprobs: Float[Array, "batch width"]
    sampling_logprobs: Float[Array, "batch width"]
    length: Int[Array, " batch"]
    prompt_length: Int[Array, " batch"]
    stopped: Bool[Array, " batch"]
    rounds: Int[Array, " batch"]
    proposed: Int[Array, " batch"]
    tested: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    stamp: Int[Array, " batch"]
    exact: bool = struct.field(pytree_node=False)
    card: Card = struct.field(pytree_node=False, repr=False)

    @property
    def version(self) -> Version | None:
        """That of the target's weights, if they have one."""
        if len(stamps := np.unique(to_host(self.stamp))) != 1:
            raise ValueError(f"these rollouts are of {len(stamps)} versions: see their `stamp`")
        return read_stamp(self.card, stamps[0])

    def output(self) -> list[list[int]]:
        """Each row's new tokens, copied to the host."""
        rows = zip(*to_host((self.tokens, self.mask)), strict=True)
        return [tokens[mask].tolist() for tokens, mask in rows]


def rollout(
    target: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    draft: DraftLike = None,
    k: KLike | Sequence[int] = None,
    tree: TreeLike = None,
    rule: str | AcceptanceRule = "token",
    layout: str = "replay_frontier",
    processors: Sequence[LogitsProcessor] = (),
    draft_processors: Sequence[LogitsProcessor] | None = None,
    max_new_tokens: int | Sequence[int] = 128,
    temperature: float | Sequence[float] = 0.0,
    seed: int | Sequence[int | None] | None = 0,
    n: int | Sequence[int] = 1,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    batch_size: int | None = None,
    pad_to: int | None = None,
    **sampling: Unpack[Sampling],
) -> Rollouts:
    """The tokens of `generate`, left on the device. Only each row's status is read on the host.

    The keywords and the errors are those of `generate`, but for these two.

    Args:
        batch_size: The rows that run together, by default all. A batch waits for its longest.
        pad_to: The width of the arrays. By default it is the longest prompt with its budget,
            rounded up to a multiple of 32. Each new width compiles once.
    """
    options = {"k": k, "max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    options |= {"n": n, **checked_keywords("rollout", sampling)}
    parts = {"draft": draft, "tree": tree, "rule": rule, "layout": layout, "processors": processors}
    parts |= {"draft_processors": draft_processors}
    template = ChatOptions(chat, chat_template_kwargs, tools)
    decoder, requests = prepare(target, prompts, template, options, parts)
    if not requests:
        raise ValueError("rollout needs at least one prompt")

    owners = np.repeat(np.arange(len(requests)), [request.n for request in requests])
    size = len(owners) if batch_size is None else integer("batch_size", batch_size, minimum=1)
    width, programs = _width(target.card, requests, pad_to), Programs(decoder)
    batches = _batches(decoder, requests, owners, size, width)
    with decoder.backend.placement.entered():
        done = [programs.call(_run, *batch) for batch in batches]
        rollouts, status = done[0] if len(done) == 1 else _joined(done, len(owners))
    for row in np.flatnonzero((status := to_host(status)) >= Status.BAD_LOGITS):
        raise fault(status[row], owners[row], len(rollouts.output()[row]))
    return rollouts.replace(card=target.card)  # the program's own is that of its first call


def _width(card: Card, requests: Sequence[Request], pad_to: int | None) -> int:
    needed = max(len(request.tokens) + request.max_new_tokens for request in requests)
    if pad_to is None:
        return min(-(-needed // WIDTH_STEP) * WIDTH_STEP, card.context_length)
    name = "pad_to, which holds a prompt and its budget,"
    return integer(name, pad_to, minimum=needed, maximum=card.context_length)


def _batches(
    decoder: Decoder, requests: Sequence[Request], owners: np.ndarray, size: int, width: int
) -> Iterable[tuple[Rows, Int[np.ndarray, " batch"], Int[np.ndarray, " batch"]]]:
    """Batches of one shape: some prompts, and for each row its prompt and its sample's number."""
    samples = np.arange(len(owners)) - np.searchsorted(owners, owners)
    size, shapes = min(size, len(owners)), shapes_for(requests)
    batches = np.arange(-(-len(owners) // size) * size).clip(max=len(owners) - 1).reshape(-1, size)
    most = np.ptp(owners[batches], axis=1).max() + 1
    for rows in batches:
        first, last = owners[rows[[0, -1]]]
        some = [requests[min(first + i, last)] for i in range(most)]
        prompts = lay_out(decoder, some, width + decoder.extent.spare, shapes)
        yield prompts, owners[rows] - first, samples[rows]


@jax.jit
def _run(
    decoder: Decoder, prompts: Rows, source: Int[Array, " batch"], sample: Int[Array, " batch"]
) -> tuple[Rollouts, Int[Array, " batch"]]:
    width = prompts.tokens.shape[1] - decoder.extent.spare
    rows, index = jnp.arange(len(source))[:, None], jnp.arange(decoder.k + 1)[None, :]

    def advance(carry: tuple[State, _Logprobs]) -> tuple[State, _Logprobs]:
        state, logprobs = carry
        after, info = step(decoder, state)
        places = jnp.where(info.tokens >= 0, state.length[:, None] + index, width)
        new = jnp.stack([info.logprobs, info.sampling_logprobs], dtype=logprobs.dtype)
        return after, logprobs.at[:, rows, places].set(new, mode="drop")

    first = samples_of(start(decoder, prompts), source, sample), jnp.zeros((2, len(source), width))
    state, logprobs = lax.while_loop(lambda carry: carry[0].running.any(), advance, first)
    rollouts = Rollouts(
        tokens=state.tokens[:, :width],
        mask=state.history.since(state.prompt_length)[:, :width],
        logprobs=logprobs[0],
        sampling_logprobs=logprobs[1],
        length=state.length,
        prompt_length=state.prompt_length,
        stopped=state.status == Status.STOP,
        rounds=state.generation,
        proposed=state.tally.proposed,
        tested=state.tally.tested.sum(axis=1),
        accepted=state.tally.accepted.sum(axis=1),
        stamp=jnp.full(len(source), stamp_of(decoder.target)),
        exact=decoder.rule.exact,
        card=decoder.target.card,
    )
    return pinned((rollouts, state.status), decoder.backend.placement)


@functools.partial(jax.jit, static_argnames="total")
def _joined(batches: Sequence[Any], total: int) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:total], *batches)
