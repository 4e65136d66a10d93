"""This module turns a benchmark's questions into requests that fit the target."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specjax.benchmark import question_prompts
from specjax.benchmark.questions import Question
from specjax.inputs.chat import ChatOptions
from specjax.inputs.prompts import Prompt, TooLong
from specjax.inputs.requests import make_requests
from specjax.sampling.settings import Request
from specjax.support.validation import MAX_K
from specjax_models import Card


@dataclasses.dataclass(frozen=True)
class Workload:
    """A `Workload` holds the questions that fit the target, with their first turns encoded.

    Attributes:
        card: The target's card.
        options: The keywords of `generate` that all prompts share.
        chat: How prompts go through the chat template.
        questions: The questions whose first turn fits the target's context.
        first_turns: The questions' requests at each prompt length of the sweep. Under None, they
            have their own lengths.
        skipped: For each question that was left out, a message that says why.
    """

    card: Card
    options: Mapping[str, Any]
    chat: ChatOptions
    questions: list[Question]
    first_turns: dict[int | None, list[Request]]
    skipped: list[str]

    @classmethod
    def of(
        cls,
        card: Card,
        questions: Sequence[Question],
        options: Mapping[str, Any],
        chat: ChatOptions,
        contexts: Iterable[int | None] = (),
    ) -> "Workload":
        """Encodes the questions, and resizes them to each prompt length in `contexts`.

        A question that is too long for the target is left out, with a warning.

        Raises:
            ValueError: If no question is left, or if a length does not fit the target's context.
        """
        workload = cls(card, options, chat, [], {None: []}, [])
        for number, question in enumerate(questions, 1):
            try:
                request = workload.request(
                    question.prompt, f"prompt {number} ({question.category})"
                )
            except TooLong as error:
                workload.skipped.append(str(error))
            else:
                workload.questions.append(question)
                workload.first_turns[None].append(request)
        if not workload.questions:
            raise ValueError(workload.skipped[0] if workload.skipped else "there are no prompts")
        if workload.skipped:
            warnings.warn(
                f"leaving out {len(workload.skipped)} of {len(questions)} prompts, such as "
                f"{workload.skipped[0]}",
                stacklevel=3,
            )
        workload.first_turns.update({n: workload._resized(n) for n in contexts if n is not None})
        return workload

    def request(self, prompt: Prompt, label: str) -> Request:
        """Returns the request for one prompt. An error names the prompt by its `label`."""
        options = {**self.options, "k": MAX_K}  # each decoder lowers it to its own k
        return make_requests(self.card, [prompt], options, chat=self.chat, labels=[label])[0]

    def later_turn(self, index: int, answers: Sequence[str]) -> Request | None:
        """Returns the request for a question's next turn, after the `answers` so far.

        The result is None if the question has no more turns, or if the conversation has outgrown
        the target's context.
        """
        if len(answers) > len((question := self.questions[index]).follow_ups):
            return None
        try:
            prompt = question_prompts.later_turn(self.card, question, answers, chat=self.chat)
            return self.request(prompt, f"prompt {index + 1}, turn {len(answers) + 1}")
        except TooLong:
            warnings.warn("leaving out later turns that the context cannot hold", stacklevel=1)
            return None

    def batches(self, size: int) -> list[range]:
        """Returns the questions' indices in batches of `size`. The last may be shorter."""
        indices = range(len(self.questions))
        return [indices[first : first + size] for first in indices[::size]]

    def _resized(self, length: int) -> list[Request]:
        """Returns each question's first turn as a request of exactly `length` tokens."""
        own, budget = self.first_turns[None], self.options["max_new_tokens"]
        if length + budget > self.card.context_length:
            raise ValueError(
                f"a context of {length} and {budget} new tokens do not fit the target's "
                f"{self.card.context_length}"
            )
        texts = question_prompts.resized(self.card, [r.tokens for r in own], length, chat=self.chat)
        return [dataclasses.replace(own[0], tokens=t, max_new_tokens=budget) for t in texts]
