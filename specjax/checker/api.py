"""`check` and its arguments."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from specjax import round as stages
from specjax.checker.harness import Step
from specjax.checker.model_checks import check_model
from specjax.checker.plan import MAX_K, Plan
from specjax.checker.report import Report
from specjax.checker.subject import AnyDraft, Subject, built
from specjax.controllers import Controller
from specjax.core.processor import LogitsProcessor
from specjax.decoder.decoder import checked_target
from specjax.decoder.layouts import LAYOUTS, layout_named
from specjax.decoder.method import KLike, TreeLike
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords, per_prompt
from specjax.inputs.prompts import Prompt
from specjax.inputs.requests import make_requests
from specjax.rules import AcceptanceRule
from specjax.sampling.settings import Request
from specjax.support import validation
from specjax_models import Model

MAX_VOCAB_SIZE = 1024
MAX_SAMPLES = 10**8
PROMPTS = (
    "Write a Python function that checks whether a number is prime.",
    "Count from one to ten in words, and then do it again.",
)
PROMPT_IDS = ([1, 2, 3, 1, 2], [5, 4])  # for a target without a tokenizer


def check(
    draft: AnyDraft = None,
    *,
    model: Model | None = None,
    rule: str | AcceptanceRule | type[AcceptanceRule] = "token",
    processors: Sequence[LogitsProcessor] = (),
    draft_processors: Sequence[LogitsProcessor] | None = None,
    step: Step | None = None,
    k: KLike = None,
    tree: TreeLike = None,
    layout: str | None = None,
    temperature: float | Sequence[float] = (0.75, 0.0, 1.5),
    vocab_size: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    target: Model | None = None,
    prompts: Prompt | Iterable[Prompt] | None = None,
    max_new_tokens: int = 32,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    strict: bool = False,
    quiet: bool = False,
    **sampling: Unpack[Sampling],
) -> Report:
    """Runs a drafter, a rule and processors through the real round, and prints what it finds.

    Whatever is not given is the built-in one. The exact, statistical and state checks run on a toy
    model. The proposal check, of the drafts against their q, runs on a toy with a large vocabulary
    or on `target`, as do the state and greedy checks. Truncation, penalties and a long text are
    tried too. The report is true if no check failed or crashed.

    Args:
        draft: As in `generate`, or a class or function that makes that from nothing or from a
            `model`. On the toy, a toy draft takes the place of any model in it.
        model: A model of your own to check alone, in place of all that: its blocks, trees, padding
            and rollback against single steps.
        rule: As in `generate`, as are `tree`, `processors` and `draft_processors`.
        step: A round of your own, in place of `sj.step`.
        k: The most drafts in a round, or a controller. Fewer are checked too.
        layout: One layout, where not both are wanted.
        temperature: One or several. The first gets the most attention.
        vocab_size: The toy's, whose last token is the EOS. By default it has 4, and toys of 256
            and 8,192 are sampled too.
        samples: For the statistical check: by default 200,000 on the toy. If the toy cannot serve
            the drafter, that check moves to `target`, by default with 512. The proposal check takes
            a hundredth as many keys, and at least 2,048.
        seed: It gives the toy's tables and prompts, and the samples.
        target: A real model, to run on `prompts` for up to `max_new_tokens`.
        chat: As in `generate`, for those prompts, as are `chat_template_kwargs` and `tools`.
        strict: Whether it is a failure if the exact or the state check is skipped, or the exact
            one falls back to float32.
        quiet: Whether to leave the printing to the caller.
        **sampling: As in `generate`. The toy's tokens spell "a", "b", "c" and so on.
    """
    seed = validation.integer("seed", seed, maximum=validation.MAX_SEED)
    for each in model, target:
        if isinstance(each, Model) and each.backend.placement.spans_processes:
            raise ValueError(
                f"the check runs in one process, and {each.card.name!r} lies across several; load "
                "it on a mesh of jax.local_devices()"
            )
    if model is not None:
        others = (draft, draft_processors, step, k, tree, layout, target, prompts)
        if any(each is not None for each in others) or rule != "token" or processors or sampling:
            raise ValueError(
                "a model is checked alone; to check a method on it, make it the target"
            )
        return _shown(check_model(model, seed), quiet)
    subject = Subject(
        draft=draft,
        rule=built(rule) if isinstance(rule, type) else rule,
        processors=_instances(processors),
        draft_processors=_instances(draft_processors),
        k=built(k) if isinstance(k, type) else k,
        tree=tree,
        card=None if target is None else checked_target(target).card,
        step=stages.step if step is None else step,
        sampling=checked_keywords("check", sampling),
    )
    if not isinstance(subject.k, str | Controller | None):
        validation.integer("k", k, minimum=1, maximum=MAX_K)
    if not callable(subject.step):
        raise TypeError(f"step must be a function of a decoder and a state, not {step!r:.60}")
    if samples is not None:
        samples = validation.integer("samples", samples, minimum=1, maximum=MAX_SAMPLES)
    if vocab_size is not None:
        vocab_size = validation.integer("vocab_size", vocab_size, minimum=2, maximum=MAX_VOCAB_SIZE)
    members: Any = draft if validation.is_list(draft) else [draft]
    if target is None and any(isinstance(member, Model) for member in members):
        raise ValueError("a draft model needs a target, since a toy takes its place on the toy")
    template = ChatOptions(chat, chat_template_kwargs, tools)
    plan = Plan(
        subject=subject,
        temperatures=_temperatures(temperature),
        vocab_size=vocab_size,
        samples=samples,
        seed=seed,
        target=target,
        real_requests=_real_requests(target, prompts, subject, max_new_tokens, template),
        strict=strict,
    )
    findings = plan.run(list(LAYOUTS) if layout is None else [layout_named(layout).name])
    heat = ", ".join(f"{value:g}" for value in plan.temperatures)
    title = f"{subject}, at k = {plan.depth} and temperature {heat}"
    return _shown(Report(title, tuple(findings)), quiet)


def _shown(report: Report, quiet: bool) -> Report:
    if not quiet:
        print(report)
    return report


def _instances(given: Any) -> Any:
    if not validation.is_list(given):
        return given
    return [built(item) if isinstance(item, type) else item for item in given]


def _temperatures(given: Any) -> list[float]:
    values = validation.plain(given)
    if not (values := values if validation.is_list(values) else [values]):
        raise ValueError("temperature needs at least one value")
    return per_prompt({"temperature": values}, len(values))["temperature"]


def _real_requests(
    target: Model | None,
    prompts: Prompt | Iterable[Prompt] | None,
    subject: Subject,
    budget: int,
    chat: ChatOptions,
) -> list[Request]:
    budget = validation.integer("max_new_tokens", budget, minimum=1)
    if target is None:
        if prompts is not None or chat.tools or chat.chat_template_kwargs:
            raise ValueError("prompts need a target: the toy model makes its own")
        return []
    card = checked_target(target).card
    options = {"k": validation.MAX_K, "max_new_tokens": budget, **subject.sampling}
    if prompts is None:
        ids = [[token % card.vocab_size for token in prompt] for prompt in PROMPT_IDS]
        prompts = PROMPTS if card.tokenizer.pieces else ids
    if not (requests := make_requests(card, prompts, options, chat=chat)):
        raise ValueError("the check of a target needs at least one prompt")
    return requests
