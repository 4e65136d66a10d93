"""This module turns published tokens into text that will not be taken back."""

import codecs
from collections.abc import Collection, Iterable, Sequence

from specjax_models import Tokenizer


class TextBuffer:
    """A `TextBuffer` decodes tokens, holding back half characters and the start of a stop string.

    `stop_found` is the stop string that has ended the text, if one has.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[bytes], ends: Collection[int], starts_text: bool
    ) -> None:
        self._spell, self._stops, self._ends = tokenizer.spell, stops, ends
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._first = b"", starts_text
        self.stop_found: str | None = None

    def add(self, tokens: Iterable[int], *, final: bool) -> str:
        """Takes more tokens, and returns the text that has become certain.

        A token that completes a stop string must be the last. With `final`, nothing is held back.
        """
        held = self._held
        for token in tokens:
            if token not in self._ends and self._spell(token):
                held += self._spell(token, self._first)
                self._first = False
        if found := [(at, stop) for stop in self._stops if (at := held.find(stop)) >= 0]:
            at, stop = min(found)
            held, self.stop_found = held[:at], stop.decode()
        certain = len(held) if final else self._certain(held)
        self._held = held[certain:]
        return self._decoder.decode(held[:certain], final)

    def _certain(self, held: bytes) -> int:
        """Returns how many of the held bytes cannot be the start of a stop string."""
        reach = max(map(len, self._stops), default=0)
        starts = range(max(0, len(held) - reach), len(held))
        open_ = (at for at in starts if any(stop.startswith(held[at:]) for stop in self._stops))
        return next(open_, len(held))
