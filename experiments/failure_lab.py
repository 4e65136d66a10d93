"""This script runs the checker on decoders that are wrong on purpose, and shows what catches each.

    python experiments/failure_lab.py [NAME ...] [--seed S] [--reports]

Every variant has the right shapes and writes fluent text. The exit status is 1 if one gets through.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

import specjax as sj
from specjax import round as stages

# The one name here that is not public. Only a round that rewires its own random streams needs it.
from specjax.core.randomness import Chance
from specjax.drafters import ModelDrafter
from specjax.rules import TokenRule

Logits = Float[Array, "batch vocab"]
Round = tuple[sj.State, sj.RoundInfo]


def at(rows: Any, index: Int[Array, " batch"]) -> Array:
    """Returns `rows[i, index[i]]` for each batch row i. An index past the end gives the last."""
    return rows[jnp.arange(len(rows)), index]


# Wrong rules.


class CorrectionFromP(TokenRule):
    """This rule draws the correction from p, and not from the residual."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        right = super().decide(scores, draft, acceptance, terminal)
        return right.replace(token=terminal.categorical(at(scores.p, right.accepted)))


class CorrectionFromQ(TokenRule):
    """This rule draws the correction from q, and not from the residual."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        right = super().decide(scores, draft, acceptance, terminal)
        wrong = terminal.categorical(at(draft.logits, right.accepted))
        return right.replace(token=jnp.where(right.from_residual, wrong, right.token))


class WrongCorrectionRow(TokenRule):
    """This rule takes the residual's p from the position after the rejected draft."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        right = super().decide(scores, draft, acceptance, terminal)
        wrong = terminal.residual(
            at(scores.p, right.accepted + 1), at(draft.logits, right.accepted)
        )
        return right.replace(token=jnp.where(right.from_residual, wrong, right.token))


class BonusFromQ(TokenRule):
    """This rule draws the bonus token from the last draft's q, and not from p."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        right = super().decide(scores, draft, acceptance, terminal)
        wrong = terminal.categorical(at(draft.logits, draft.count - 1))
        return right.replace(token=jnp.where(right.from_residual, right.token, wrong))


class UncountedDraws(TokenRule):
    """This rule reports no acceptance draws as used, so the next round takes them again."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        right = super().decide(scores, draft, acceptance, terminal)
        return right.replace(draws=0 * right.draws)


@dataclasses.dataclass
class FakeAcceptanceStream:
    """This stands in for the acceptance stream, with any function as its `bernoulli`."""

    bernoulli: Callable[[Float[Array, "batch k"]], Array]


class AcceptAll(TokenRule):
    """This rule accepts every draft."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        return super().decide(
            scores, draft, FakeAcceptanceStream(lambda _: draft.drafted), terminal
        )


class AcceptOnConfidence(TokenRule):
    """This rule accepts a draft with probability q, and not min(1, p / q)."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        confidence = draft.drafted * draft.probabilities(scores.p)[1]
        return super().decide(
            scores,
            draft,
            FakeAcceptanceStream(lambda _: acceptance.bernoulli(confidence)),
            terminal,
        )


class ReusedUniform(TokenRule):
    """This rule draws the correction with the uniform number that rejected the draft."""

    def decide(
        self, scores: sj.Scores, draft: sj.Draft, acceptance: sj.Stream, terminal: sj.Stream
    ) -> sj.Decision:
        right = super().decide(scores, draft, acceptance, terminal)
        uniform = at(acceptance.uniform(draft.tokens.shape[1]), right.accepted)
        rows = (jax.nn.softmax(at(logits, right.accepted)) for logits in (scores.p, draft.logits))
        wrong = (sj.coupling.residual(*rows).cumsum(axis=1) > uniform[:, None]).argmax(axis=1)
        return right.replace(token=jnp.where(right.from_residual, wrong, right.token))


# Wrong drafters: each reports a q that differs from the one it drew from.


@dataclasses.dataclass
class TopKStream:
    """This wraps the proposal stream, and draws only among the `top` likeliest tokens."""

    stream: sj.Stream
    top: int

    def categorical(self, logits: Logits, number: Array) -> Int[Array, " batch"]:
        least = jax.lax.top_k(logits, min(self.top, logits.shape[1]))[0][:, -1:]
        return self.stream.categorical(jnp.where(logits < least, -jnp.inf, logits), number)


class Truncated(ModelDrafter):
    """This drafter draws from the `top` likeliest tokens, but reports the whole q."""

    top: int = struct.field(pytree_node=False)

    def propose(self, state: Any, context: sj.Context, stream: sj.Stream) -> tuple[sj.Draft, Any]:
        return super().propose(state, context, TopKStream(stream, self.top))


class ScheduledWithHindsight(ModelDrafter):
    """This drafter keeps as many of two drafts as promise the most tokens a second.

    Its confidence in the second depends on the first one's token, and so then does whether the
    first is verified. For p = (0.7, 0.3) and q = (0.5, 0.5), the output is (0.85, 0.15). A search
    that stopped at the first fall would be exact. The case is from appendix A of the DSpark paper.
    """

    def propose(self, state: Any, context: sj.Context, stream: sj.Stream) -> tuple[sj.Draft, Any]:
        draft, state = super().propose(state, context, stream)
        second = jnp.where(draft.tokens[:, 0] == 0, 0.9, 0.0)
        confidence = jnp.stack([jnp.ones_like(second), jnp.full_like(second, 0.8), second], axis=1)
        tokens = confidence.cumprod(axis=1).cumsum(axis=1)  # expected with 0, 1 and 2 drafts
        passes_a_second = jnp.array([[1.0, 0.5, 0.45]])
        best = (tokens * passes_a_second).argmax(axis=1)
        return draft.replace(count=jnp.minimum(draft.count, best)), state


class Follower(sj.Drafter):
    """This drafter is exact: it favours tokens that followed the latest one earlier in the text.

    Its subclasses override `source`, and so draw from another distribution than they report.
    """

    def propose(self, state: Any, context: sj.Context, stream: sj.Stream) -> tuple[sj.Draft, Any]:
        text, length = context.tokens, context.length
        rows, in_text = jnp.arange(len(text)), jnp.arange(text.shape[1])[None, :] < length[:, None]
        prior = jnp.full((len(text), context.vocab_size), 1 / context.vocab_size)
        tokens, qs = [at(text, length - 1)], []
        for position in range(context.k):
            votes = in_text[:, 1:] & (text[:, :-1] == tokens[-1][:, None])
            raw = jnp.log(prior.at[rows[:, None], text[:, 1:]].add(votes))
            qs.append(context.policy(raw))
            tokens.append(stream.categorical(self.source(raw, context), position))
        return sj.Draft(jnp.stack(tokens[1:], axis=1), context.limit, jnp.stack(qs, axis=1)), state

    def source(self, raw: Logits, context: sj.Context) -> Logits:
        """Returns the logits to draw from. The q that is reported is `context.policy(raw)`."""
        return context.policy(raw)


class TemperatureOnly(Follower):
    """This drafter applies the temperature itself, and so omits truncation and penalties."""

    def source(self, raw: Logits, context: sj.Context) -> Logits:
        temperature = context.policy.settings.temperature[:, None]
        return jnp.where(temperature == 0, context.policy(raw), raw / temperature)


class Shortlist(Follower):
    """This drafter draws only among the first 1,000 ids, which is right on a small vocabulary."""

    def source(self, raw: Logits, context: sj.Context) -> Logits:
        return context.policy(raw).at[:, 1000:].set(-jnp.inf)


class FlatterWhenLong(Follower):
    """This drafter draws from a flatter q than it reports once the text passes 1,024 tokens."""

    def source(self, raw: Logits, context: sj.Context) -> Logits:
        return context.policy(jnp.where(context.length[:, None] > 1024, raw / 2, raw))


def small_target() -> sj.Model:
    """Returns a one-layer Llama with random weights and 4,096 tokens."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 4096, "max_position_embeddings": 2048}
    return sj.random_model({"model_type": "llama", **sizes}, dtype="float32")


# Wrong rounds.


def finish(decoder: sj.Decoder, state: sj.State, draft: sj.Draft, scores: sj.Scores) -> Round:
    """Runs the stages that follow verification, exactly as `sj.step` does."""
    decision, info = stages.decide(decoder, state, draft, scores)
    state = stages.commit_cache(decoder, state, decision, info)
    state = stages.commit_output(decoder, state, decision, info)
    return stages.prepare(decoder, state, scores, decision, info), info


def go_on_after_rejection(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that corrects each rejected draft in place, and goes on to the next.

    The later drafts are then tested against logits that were computed after the rejected token.
    """
    state, draft = stages.propose(decoder, state)
    state, scores = stages.verify(decoder, state, draft)
    stream, k = decoder.stream(state, sj.Purpose.ACCEPTANCE), decoder.k
    passed = stream.bernoulli(sj.coupling.acceptance_probability(*draft.probabilities(scores.p)))
    fixes = [stream.residual(scores.p[:, i], draft.logits[:, i], number=k + i) for i in range(k)]
    draft = draft.replace(tokens=jnp.where(passed, draft.tokens, jnp.stack(fixes, axis=1)))
    scores = scores.replace(block=draft.block(state.frontier, state.running))
    state, info = finish(decoder.replace(rule=AcceptAll()), state, draft, scores)
    return state.replace(counters=state.counters.at[:, sj.Purpose.ACCEPTANCE].add(2 * k)), info


def shift_logits(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that scores each draft with the logits of the next position."""
    state, draft = stages.propose(decoder, state)
    state, scores = stages.verify(decoder, state, draft)
    return finish(decoder, state, draft, scores.replace(p=jnp.roll(scores.p, -1, axis=1)))


@dataclasses.dataclass
class PatchedTarget:
    """This wraps a target model, and replaces its `extend` method."""

    model: sj.Model
    extend: Callable[[Any, sj.Block], tuple[Array, Any]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def verify_with(extend: Callable[..., Any], decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round whose verification calls `extend` in place of the target's own."""
    state, draft = stages.propose(decoder, state)
    patched = decoder.replace(target=PatchedTarget(decoder.target, extend))
    state, scores = stages.verify(patched, state, draft)
    return finish(decoder, state, draft, scores)


def shift_positions(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that verifies every token one position too late."""

    def extend(cache: Any, block: sj.Block) -> tuple[Array, Any]:
        return decoder.target.extend(cache, block.replace(depth=block.depth + 1))

    return verify_with(extend, decoder, state)


def duplicate_frontier(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that puts the text's last token in the cache, and then verifies it again."""
    target, fed = decoder.target, state.running.astype(jnp.int32)

    def extend(cache: Any, block: sj.Block) -> tuple[Array, Any]:
        _, cache = target.extend(cache, sj.Block.chain(state.frontier[:, None], fed))
        return target.extend(target.commit(cache, cache.length + fed), block)

    return verify_with(extend, decoder, state)


def attend_across_requests(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round in which each row also attends to its neighbour's drafts.

    The two blocks are packed together, under a mask that looks at positions and not at rows.
    """

    def extend(cache: Any, block: sj.Block) -> tuple[Array, Any]:
        tokens = jnp.concatenate([block.tokens, jnp.roll(block.tokens, 1, axis=0)], axis=1)
        depth = jnp.tile(block.depth, (1, 2))
        features, _ = decoder.target.extend(
            cache, sj.Block(tokens, depth, sj.visibility(depth, depth))
        )
        return features[:, : block.tokens.shape[1]], decoder.target.extend(cache, block)[1]

    return verify_with(extend, decoder, state)


def commit_rejected_kv(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that keeps the keys and values of the first rejected draft in the cache."""
    state, draft = stages.propose(decoder, state)
    state, scores = stages.verify(decoder, state, draft)
    decision, info = stages.decide(decoder, state, draft, scores)
    one_more = info.replace(count=info.count + (info.accepted < info.proposed))
    state = stages.commit_cache(decoder, state, decision, one_more)
    state = stages.commit_output(decoder, state, decision, info)
    return stages.prepare(decoder, state, scores, decision, info), info


def with_stale_state(
    decoder: sj.Decoder, state: sj.State, is_stale: Callable[[sj.State], Array]
) -> Round:
    """Runs a round after which some rows' recurrent state lacks the drafts that were accepted.

    They get the state and the convolution's tail after the block's first token, with the right
    length. `is_stale` picks them from the next state. Keys and values are not affected.
    """
    state, draft = stages.propose(decoder, state)
    state, scores = stages.verify(decoder, state, draft)
    after, info = finish(decoder, state, draft, scores)
    if getattr(state.cache, "rewinds", True):
        return after, info
    right = after.cache.length
    length = jnp.where(is_stale(after), jnp.minimum(state.cache.length + 1, right), right)
    return after.replace(
        cache=decoder.target.commit(state.cache, length).replace(length=right)
    ), info


def stale_without_drafts(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that leaves a stale recurrent state if the next round has no drafts.

    An engine that keeps a state for each draft does this if only its speculative path looks up
    which one was accepted, and its plain path reads the first.
    """

    def rests(after: sj.State) -> Array:
        return after.running & (stages.context_for(decoder, after).limit == 0)

    return with_stale_state(decoder, state, rests)


def stale_in_every_round(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that never applies the accepted drafts to the recurrent state.

    A drafter that reads the target's own state is as wrong as the target, so acceptance looks fine.
    """
    return with_stale_state(decoder, state, lambda after: after.running)


class FrequencyPenalty(sj.LogitsProcessor):
    """This processor is correct: it lowers a token's logit each time that it is generated."""

    def init(self, context: sj.Context) -> Int[Array, "batch vocab"]:
        return jnp.zeros((len(context.length), context.vocab_size), jnp.int32)

    def process(self, state: Int[Array, "batch vocab"], logits: Logits) -> Logits:
        return logits - 0.5 * state

    def advance(self, state: Int[Array, "batch vocab"], token: Int[Array, " batch"]) -> Array:
        return state + jax.nn.one_hot(token, state.shape[1], dtype=jnp.int32)


def advance_on_rejected(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round that also advances the processors on the rejected drafts."""
    state, info = sj.step(decoder, state)
    index = jnp.arange(decoder.k)[None, :]
    rejected = (info.accepted[:, None] <= index) & (index < info.proposed[:, None])
    return stages.advance_processors(decoder, state, jnp.where(rejected, info.log.tokens, -1)), info


class SharedNoise(Chance):
    """This source of streams gives the correction the same noise as the first draft."""

    inner: Chance

    def stream(self, state: sj.State, purpose: sj.Purpose, kernels: str) -> sj.Stream:
        shared = sj.Purpose.PROPOSAL if purpose == sj.Purpose.TERMINAL else purpose
        return self.inner.stream(state, shared, kernels)


def reuse_draft_noise(decoder: sj.Decoder, state: sj.State) -> Round:
    """Runs a round whose correction reuses the noise that drew the first draft."""
    return sj.step(decoder.replace(chance=SharedNoise(decoder.chance)), state)


#: The keywords of `sj.check` for each variant. A `target` is a function that makes one.
VARIANTS: dict[str, dict[str, Any]] = {
    "correction-from-p": {"rule": CorrectionFromP()},
    "correction-from-q": {"rule": CorrectionFromQ()},
    "wrong-correction-row": {"rule": WrongCorrectionRow()},
    "going-on-after-rejection": {"step": go_on_after_rejection},
    "bonus-from-q": {"rule": BonusFromQ()},
    "shifted-logits": {"step": shift_logits},
    "shifted-positions": {"step": shift_positions},
    "duplicated-frontier": {"step": duplicate_frontier},
    "attention-across-requests": {"step": attend_across_requests},
    "rejected-kv-committed": {"step": commit_rejected_kv},
    "stale-state-without-drafts": {"step": stale_without_drafts},
    "stale-state-in-every-round": {"step": stale_in_every_round, "draft": "early-exit:1"},
    "processor-advanced-on-rejected": {
        "step": advance_on_rejected,
        "processors": [FrequencyPenalty()],
    },
    "confidence-as-acceptance": {"rule": AcceptOnConfidence()},
    "every-draft-accepted": {"rule": AcceptAll()},
    "argmax-draft-with-soft-q": {"draft": lambda model: Truncated(model, top=1)},
    "top-2-draft-with-uncut-q": {"draft": lambda model: Truncated(model, top=2)},
    "top-50-draft-with-uncut-q": {"draft": lambda model: Truncated(model, top=50)},
    "draft-verified-by-its-token": {"draft": ScheduledWithHindsight},
    "draft-with-temperature-only": {"draft": TemperatureOnly()},
    "draft-wrong-on-a-long-text": {"draft": FlatterWhenLong()},
    "shortlist-draft": {"draft": Shortlist()},
    "shortlist-draft-on-a-target": {"draft": Shortlist(), "target": small_target},
    "residual-reuses-draft-noise": {"step": reuse_draft_noise},
    "residual-reuses-uniform": {"rule": ReusedUniform()},
    "draws-not-counted": {"rule": UncountedDraws()},
}


def examine(name: str, **options: Any) -> sj.Report:
    """Returns the checker's report on the named variant; `options` go to `sj.check`."""
    keywords = {key: x() if key == "target" else x for key, x in VARIANTS[name].items()}
    return sj.check(**keywords, k=2, layout="replay_frontier", quiet=True, **options)


def main(argv: list[str] | None = None) -> int:
    """Prints which checks catch each variant, and returns 1 if any variant is missed."""
    parser = argparse.ArgumentParser(description="Which check catches which wrong decoder.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(VARIANTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reports", action="store_true", help="print each whole report too")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - VARIANTS.keys():
        parser.error(f"there is no variant named {min(unknown)!r}")

    line = "{:<31} {:<8} {:<12} {:<9} {:<8} {}".format
    checks = ("exact", "statistical", "proposal", "state")
    marks = {"failed": "caught", "passed": "-", "skipped": "n/a", "crashed": "crashed"}
    print(line("variant", *checks, "smallest wrong sequence"))
    missed = 0
    for name in arguments.names or VARIANTS:
        report = examine(name, seed=arguments.seed)
        wrong = next((f.counterexample for f in report.findings if f.counterexample), None)
        example = wrong and f"{list(wrong.tokens)}: {wrong.observed:.3f}, not {wrong.expected:.3f}"
        statuses = {f.check: f.status for f in [*report.findings[::-1], *report.failures]}
        cells = (marks[statuses.get(check, "skipped")] for check in checks)
        print(line(name, *cells, example or ""), flush=True)
        if arguments.reports:
            print(f"\n{report}\n")
        missed += not report.failures
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
