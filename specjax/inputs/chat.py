"""This module puts a prompt through the checkpoint's chat template."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from specjax.support.validation import is_list
from specjax_models import Tokenizer

Messages: TypeAlias = Sequence[Mapping[str, Any]]
#: JSON schemas of functions, or Python functions with type hints and a docstring.
Tools: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]] | None
TemplateKwargs: TypeAlias = Mapping[str, Any] | None

# These arguments of `apply_chat_template` would cut the prompt, or give something other than ids.
_RESERVED = frozenset(
    [
        *("conversation", "messages", "finished", "tools"),
        *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
        *("return_dict", "return_tensors", "return_assistant_tokens_mask"),
    ]
)


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    """A `ChatPrompt` is a prompt with its own system message, tools or template variables."""

    prompt: str | Messages
    system: str | None = None
    tools: Tools = None
    chat_template_kwargs: TemplateKwargs = None

    @property
    def messages(self) -> Messages:
        """Returns the whole conversation, in which a string prompt is the user's message."""
        own = self.prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *([{"role": "user", "content": own}] if isinstance(own, str) else own)]


@dataclasses.dataclass(frozen=True)
class ChatOptions:
    """`ChatOptions` holds a call's `chat`, `chat_template_kwargs` and `tools`, and checks them."""

    chat: bool = True
    chat_template_kwargs: TemplateKwargs = None
    tools: Tools = None

    def __post_init__(self) -> None:
        variables, tools = self.chat_template_kwargs, self.tools
        if variables is not None:
            if not isinstance(variables, Mapping) or not all(isinstance(k, str) for k in variables):
                raise ValueError(
                    f"chat_template_kwargs must map names to values, not {variables!r:.60}"
                )
            for name in sorted(_RESERVED & variables.keys()):
                hint = "; give it as `tools`" * (name == "tools")
                raise ValueError(f"chat_template_kwargs cannot set {name}{hint}")
        if tools is not None and not (
            is_list(tools) and all(isinstance(tool, dict) or callable(tool) for tool in tools)
        ):
            raise ValueError(f"tools must list JSON schemas or functions, not {tools!r:.60}")

    def wraps(self, prompt: Any, tokenizer: Tokenizer) -> bool:
        """Returns whether a prompt goes through the template. Otherwise it is continued as it is.

        Raises:
            ValueError: If a string would skip the template, and so lose what is meant for that.
        """
        own = prompt if isinstance(prompt, ChatPrompt) else ChatPrompt(prompt)
        if not isinstance(own.prompt, str):
            return is_conversation(own.prompt)
        keywords = self._keywords(own)
        if self.chat and (tokenizer.chat_template or keywords.get("chat_template")):
            return True
        if lost := ["the system message"] * bool(own.system) + sorted(keywords):
            why = "the checkpoint has none" if self.chat else "that is turned off"
            raise ValueError(f"only a chat template can use {' and '.join(lost)}, and {why}")
        return False

    def encode(self, prompt: ChatPrompt, tokenizer: Tokenizer, *, finished: bool) -> list[int]:
        """Returns the ids of a conversation. A `finished` one opens no turn for the assistant."""
        messages = [_with_text_content(message) for message in prompt.messages]
        return tokenizer.encode_chat(messages, finished=finished, **self._keywords(prompt))

    def _keywords(self, prompt: ChatPrompt) -> dict[str, Any]:
        """Returns the template's variables. A record's own win over those of the call."""
        keywords = {**(self.chat_template_kwargs or {}), **(prompt.chat_template_kwargs or {})}
        tools = prompt.tools or self.tools
        return keywords | ({"tools": list(tools)} if tools else {})


def is_conversation(prompt: Any) -> bool:
    """Returns whether a prompt is a list of messages, each with a role and what it says."""

    def is_message(message: Any) -> bool:
        return (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and ("content" in message or "tool_calls" in message)
        )

    return is_list(prompt) and len(prompt) > 0 and all(map(is_message, prompt))


def _with_text_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Joins content that comes in parts. A template would write a list as Python source."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    parts: Any = content if is_list(content) else [None]
    if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        return {**message, "content": "".join(part["text"] for part in parts)}
    raise ValueError(f"a message's content must be text, not {content!r:.60}")
