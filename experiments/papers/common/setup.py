"""This module has the models, prompts and sizes that the papers' figures are measured with."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import specjax as sj
from specjax.benchmark import Question, hardware

Pair = tuple[str, ...]  # a target, and then its drafts

_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct".format


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mode:
    """A `Mode` holds the models and sizes of `--quick` or `--full`.

    Attributes:
        t5: The encoder-decoder target and then its drafts. `gpt2` and `chat` are the other
            families.
        prompts: The number of prompts for each task that is timed.
        samples: The number of prompts for a task whose rounds are only counted.
        tokens: The most new tokens in an answer.
    """

    name: str
    t5: Pair
    gpt2: Pair
    chat: Pair
    prompts: int
    samples: int
    tokens: int
    repeats: int
    longest: int  # characters of an article
    max_k: int
    tree_sizes: tuple[int, ...]
    steps: int  # of training


QUICK = Mode(
    name="quick",
    t5=("google/flan-t5-base", "google/flan-t5-small"),
    gpt2=("openai-community/gpt2", "distilbert/distilgpt2"),
    chat=(_SMOL("360M"), _SMOL("135M")),
    prompts=3,
    samples=8,
    tokens=48,
    repeats=1,
    longest=1500,
    max_k=8,
    tree_sizes=(4, 8, 16, 32),
    steps=200,
)
FULL = Mode(
    name="full",
    t5=("google-t5/t5-large", "google-t5/t5-small", "google-t5/t5-base"),
    gpt2=("openai-community/gpt2-large", "distilbert/distilgpt2", "openai-community/gpt2"),
    chat=(_SMOL("1.7B"), _SMOL("135M")),
    prompts=8,
    samples=80,
    tokens=128,
    repeats=3,
    longest=2500,
    max_k=8,
    tree_sizes=(4, 8, 16, 32, 64, 128),
    steps=2000,
)

_INSTRUCTIONS = {
    ("t5", "translation"): "translate English to German: {}",
    ("t5", "summaries"): "summarize: {}",
    ("chat", "summaries"): "Summarize this article.\n\n{}",
    ("chat", "code"): "Complete this Python function.\n\n{}",
}


@dataclasses.dataclass(frozen=True)
class Setup:
    """A `Setup` gives the models and prompts of one mode.

    Without Spec-Bench's or HumanEval's file, the stand-ins in prompts.json take their place.
    """

    mode: Mode
    spec_bench: Path | None = None
    humaneval: Path | None = None

    def models(self, family: str) -> tuple[sj.Model, dict[str, sj.Model]]:
        """Returns a family's target in its published precision, and its int8 drafts by name."""
        target, *drafts = getattr(self.mode, family)
        return _load(target, None), {short(name): _load(name, "int8") for name in drafts}

    def pair(self, family: str) -> tuple[sj.Model, sj.Model]:
        """Returns a family's target and its first draft."""
        target, drafts = self.models(family)
        return target, next(iter(drafts.values()))

    def questions(self, family: str, task: str) -> list[Question]:
        """Returns a task's questions, each with the instruction that the family needs."""
        instruction = _INSTRUCTIONS.get((family, task), "{}")
        return [
            Question(instruction.format(text), category=task, reference=reference)
            for text, reference in self._texts(task)
        ]

    def prompts(self, family: str, task: str, count: int) -> list[Any]:
        """Returns `count` prompts of a task. They repeat if there are too few."""
        found = self.questions(family, task)
        return [found[i % len(found)].prompt for i in range(count)]

    def source(self, task: str) -> str:
        """Returns where a task's prompts come from, for a caption."""
        if task == "code" and self.humaneval:
            return "HumanEval"
        if task == "translation" and self.spec_bench:
            return "Spec-Bench's WMT14"
        if task == "summaries" and self.spec_bench:
            return f"Spec-Bench's CNN/Daily Mail, up to {self.mode.longest:,} characters"
        return "specjax's own stand-ins"

    def names(self, family: str) -> str:
        """Returns the names of a family's target and first draft, for a caption."""
        target, draft, *_ = map(short, getattr(self.mode, family))
        return f"{target} with an int8 {draft} draft"

    def machine(self, family: str) -> str:
        """Returns the hardware and the back end that a family runs on, for a caption."""
        on = hardware(self.pair(family)[0])
        chip = f"{on['cores']} cores of {on['cpu']}" if on["device"] == "cpu" else on["device"]
        return f"{chip} ({on['backend']})"

    def _texts(self, task: str) -> list[tuple[str, str | None]]:
        """Returns each of a task's texts with its reference answer, or with None."""
        if task == "code" and self.humaneval:
            return [(str(q.prompt), None) for q in sj.benchmark.read_questions(self.humaneval)]
        if task not in ("translation", "summaries") or not self.spec_bench:
            own = json.loads(Path(__file__).with_name("prompts.json").read_text(encoding="utf-8"))
            return [(each, None) if isinstance(each, str) else tuple(each) for each in own[task]]
        category = "summarization" if task == "summaries" else task
        questions = sj.benchmark.read_questions(self.spec_bench)
        pairs = [
            (str(q.prompt).removeprefix("Summarize: "), q.reference[0])
            for q in questions
            if q.category == category and q.reference and len(q.prompt) <= self.mode.longest
        ]
        if len(pairs) < 2:
            raise ValueError(f"{self.spec_bench} lacks Spec-Bench's {category} questions")
        # Its translations are into English, so their references are the English sources.
        return pairs if task == "summaries" else [(english, None) for _, english in pairs]


def short(name: str) -> str:
    """Returns a model's name without its owner and without "-Instruct"."""
    return Path(name).name.removesuffix("-Instruct")


@functools.cache
def _load(name: str, quantize: str | None) -> sj.Model:
    return sj.load(name, quantize=quantize)
