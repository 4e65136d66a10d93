"""`bench`: every method in turn on each batch, so that a machine's drift hits all alike."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from specjax.benchmark import machine, plan, scoring
from specjax.benchmark.own_code import code_digest
from specjax.benchmark.questions import Questions, limited, questions_from
from specjax.benchmark.records import Sample, Setting
from specjax.benchmark.result import Benchmark
from specjax.benchmark.sample_file import Logbook
from specjax.benchmark.timing import timed
from specjax.core.processor import LogitsProcessor
from specjax.decoder.decoder import Decoder, checked_target
from specjax.decoder.method import KLike, TreeLike
from specjax.drafters.by_name import DraftLike
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords
from specjax.persistence.manifest import decoder_fields
from specjax.rules import AcceptanceRule
from specjax.sampling.settings import Request
from specjax.support.console import bar, say
from specjax.support.descriptions import describe
from specjax.support.validation import integer
from specjax_models import Model
from specjax_models.contract.digests import text_digest


def bench(
    target: Model,
    prompts: Questions = None,
    *,
    draft: DraftLike = None,
    tree: TreeLike = None,
    rule: str | AcceptanceRule = "token",
    methods: Mapping[str, Any] | None = None,
    k: KLike | Sequence[KLike] = None,
    batch_size: int | Sequence[int] = 1,
    temperature: float | Sequence[float] = 0.0,
    context: int | Sequence[int | None] | None = None,
    max_new_tokens: int = 128,
    repeats: int = 3,
    limit: int | None = None,
    scorer: scoring.Scorer | None = None,
    folder: str | os.PathLike[str] | None = None,
    processors: Sequence[LogitsProcessor] = (),
    seed: int = 0,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    progress: bool = True,
    **sampling: Unpack[Sampling],
) -> Benchmark:
    """Times methods against plain decoding. Print the result, or leave it last in a cell.

    `k`, `batch_size`, `temperature` and `context` may each be a list, and every combination runs.
    The keywords that are not described here are those of `generate`.

    Args:
        prompts: A prompt file such as Spec-Bench's, a list of prompts or `Question`s, or a mapping
            from categories to prompts. By default, the few that come with specjax.
        draft: With `tree` and `rule`, the one method to time.
        methods: Or several, by name. Each is a draft, or a mapping with any of draft, k, tree,
            rule, layout and draft_processors.
        context: A length in tokens. Each first turn is cut to it, or padded with the others' text.
        repeats: How often each prompt runs. Each time it samples anew.
        limit: The most prompts from each category.
        scorer: A function from an `Answer` to its quality.
        folder: Gets the samples as they come, and then the results, the tables and the report. A
            run that was interrupted goes on from there when it is called again. It must be local.
    """
    card, repeats = checked_target(target).card, integer("repeats", repeats, minimum=1)
    if methods is not None and (draft is not None or tree is not None or rule != "token"):
        raise ValueError("give `methods`, or one method as `draft`, `tree` and `rule`, not both")
    if methods is None and draft is not None:
        name = draft if isinstance(draft, str) else "speculative"
        methods = {name: {"draft": draft, "tree": tree, "rule": rule}}
    if not (scorer is None or callable(scorer)):
        raise TypeError(f"scorer must be a function of an Answer, not {scorer!r:.60}")
    points, variants = (
        plan.points_of(batch_size, temperature, context),
        plan.variants_of(methods, k),
    )
    decoders = plan.settings_of(target, list(variants), points, processors=processors)
    options = {"max_new_tokens": integer("max_new_tokens", max_new_tokens, minimum=1)}
    options |= {"seed": integer("seed", seed), **checked_keywords("bench", sampling)}
    questions = limited(questions_from(prompts), limit)
    template = ChatOptions(chat, chat_template_kwargs, tools)
    workload = plan.Workload.of(
        card, questions, [length for *_, length in points], options, template
    )

    settings, noted = list(decoders), _noted(target, workload, decoders, repeats)
    if folder is not None:
        noted["code"] = code_digest(list(decoders.values()))
    log = Logbook(folder, noted)
    _run(workload, decoders, repeats, log, progress)
    scorer = scorer or (None if all(s.exact for s in settings) else scoring.log_likelihood)
    samples, scorer_name = _scored(log, settings, workload, scorer)
    result = Benchmark(
        target=card.name,
        options=noted["options"],
        hardware=noted["hardware"],
        software=noted["software"],
        questions=workload.questions,
        skipped=workload.skipped,
        settings=settings,
        manifests=[log.manifests[index] for index in range(len(settings))],
        scorer=scorer_name,
        samples=samples,
    )
    if log.folder is not None:
        result.save(log.folder)
    return result


def _scored(
    log: Logbook,
    settings: Sequence[Setting],
    workload: plan.Workload,
    scorer: scoring.Scorer | None,
) -> tuple[list[Sample], str | None]:
    """The samples and the name of what scored them. A scorer's fault never costs the timings."""
    if scorer is None:
        return log.samples, None
    name = getattr(scorer, "__name__", type(scorer).__name__)
    try:
        return scoring.scored(log.samples, settings, workload.questions, scorer), name
    except Exception as error:
        if log.folder is not None:
            error.add_note(f"The timings are kept in {log.folder}: mend the scorer and run again")
            raise
        warnings.warn(f"there are no scores, since {name} failed: {error!r}", stacklevel=3)
        return log.samples, None


def _noted(
    target: Model, workload: plan.Workload, decoders: Mapping[Setting, Decoder], repeats: int
) -> dict[str, Any]:
    """All that a resumed run must share with its beginning."""
    parts = [decoder_fields(each) | {"k": each.k} for each in dict.fromkeys(decoders.values())]
    first = workload.first_turns[None][0]
    sampling = {name: repr(value) for name, value in workload.options.items() if value is not None}
    counts = {"max_new_tokens": workload.options["max_new_tokens"], "seed": first.seed}
    turns = [[q.category, q.follow_ups] for q in workload.questions]
    template = {name: describe(x) for name, x in vars(workload.chat).items() if x is not None}
    return {
        "options": sampling | counts | template | {"repeats": repeats, "chat": workload.chat.chat},
        "hardware": machine.hardware(target),
        "software": list(decoder_fields(Decoder(target))["software"]),
        "settings": list(map(dataclasses.asdict, decoders)),
        "models or methods": text_digest([{**each, "software": None} for each in parts]),
        "prompts": text_digest([turns, [r.tokens for r in workload.first_turns[None]]]),
    }


def _run(
    workload: plan.Workload,
    decoders: Mapping[Setting, Decoder],
    repeats: int,
    log: Logbook,
    show: bool,
) -> None:
    settings, points = list(decoders), dict.fromkeys(setting.point for setting in decoders)
    jobs = [
        (point, repeat, *batch)
        for point in points
        for repeat in range(repeats)
        for batch in enumerate(workload.batches(point[0]))
    ]
    done = {(settings[s.setting].point, s.repeat, s.batch) for s in log.samples}
    if done:
        again = "; to time them again, give a new folder" * (len(done) == len(jobs))
        say(f"{log.folder} holds {len(done):,} of {len(jobs):,} batches already{again}", show=show)
    with bar("batches", len(jobs), show=show) as advance:
        for number, (point, repeat, batch, questions) in enumerate(jobs):
            if (point, repeat, batch) not in done:
                own = [(i, decoders[s]) for i, s in enumerate(settings) if s.point == point]
                order = own[number % len(own) :] + own[: number % len(own)]
                job = _Job(workload, point, repeat, batch)
                log.add(*job.run(questions, order, reference=own[0][0]))
                advance(number + 1, "")


@dataclasses.dataclass(frozen=True)
class _Job:
    """One batch of questions, turn by turn. Too few are made up with copies, which are not kept."""

    workload: plan.Workload
    point: plan.Point
    repeat: int
    batch: int

    def run(
        self, questions: Sequence[int], order: Sequence[tuple[int, Decoder]], reference: int
    ) -> tuple[list[Sample], dict[int, Any]]:
        """The samples, and each setting's first manifest. Later turns follow the `reference`."""
        size, _, context = self.point
        asked = {question: self.workload.first_turns[context][question] for question in questions}
        answers: dict[int, list[str]] = {question: [] for question in asked}
        samples, turn = [], 0
        manifests: dict[int, Any] = {}
        while asked:
            rows = list(itertools.islice(itertools.cycle(asked), size))
            requests = [
                self._seeded(asked[question], turn, row) for row, question in enumerate(rows)
            ]
            timings = {index: timed(decoder, requests) for index, decoder in order}
            for index, timing in timings.items():
                manifests.setdefault(index, timing.results[0].manifest.to_dict())
                for row, question in enumerate(asked):
                    own = timing.fields(row)
                    own |= {"row": row, "question": question, "turn": turn}
                    samples.append(
                        Sample(setting=index, repeat=self.repeat, batch=self.batch, **own)
                    )
            for question, result in zip(asked, timings[reference].results, strict=False):
                answers[question].append(result.text)
            later = {q: self.workload.later_turn(q, answers[q]) for q in asked if context is None}
            asked, turn = {q: request for q, request in later.items() if request}, turn + 1
        return samples, manifests

    def _seeded(self, request: Request, turn: int, row: int) -> Request:
        """Every place has a stream of its own, which all methods share."""
        index = int(text_digest([self.repeat, self.batch, turn, row])[-7:], 16)
        return dataclasses.replace(request, temperature=self.point[1], index=index)
