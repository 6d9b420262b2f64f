"""Show text while it is being written."""

import codecs
from collections.abc import Sequence

from tokenizer import Tokenizer


class TextStream:
    """Turns one sequence's tokens into text that is safe to show: never half a character, and
    never the beginning of what may turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self.tokenizer, self.stops = tokenizer, [stop for stop in stops if stop]
        self.done = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def add(self, token: int) -> str:
        if self.done or token == self.tokenizer.end:
            return self.finish()
        text = self._held + self._decoder.decode(self.tokenizer.tokens[token])
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.done, self._held = True, ""
            return text[: min(found)]
        safe = max(0, len(text) + 1 - max(map(len, self.stops), default=1))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        rest, self._held, self.done = self._held, "", True
        return rest
