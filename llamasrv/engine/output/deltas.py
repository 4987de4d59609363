"""Turns one sequence's tokens and logprobs into deltas, until a stop string."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from llamasrv.engine.output.detokenizer import Detokenizer
from llamasrv.engine.output.logprobs import Logprob
from llamasrv.engine.output.queue import Delta, Outcome
from llamasrv.engine.request import Request
from llamasrv.native import Vocab


class DeltaBuilder:
    """Holds back each logprob until the text of its token is sent."""

    def __init__(self, request: Request, vocab: Vocab, choice: int) -> None:
        self.detokenizer = Detokenizer(request.stop() if request.stop else None)
        self.logprobs: deque[Logprob] = deque()
        """Those of the output tokens that have not been fed yet."""
        self.prompt_logprobs: list[Logprob] = []
        self._vocab, self._eog, self._visible = vocab, vocab.eog, request.visible
        self._choice = choice
        self._held: deque[tuple[int, Logprob]] = deque()
        """Each logprob that waits, with the length of the text before its token."""

    def feed(self, tokens: Iterable[int], *, is_last: bool) -> Delta:
        """Return the delta of the next tokens. At a stop string it has an outcome, and lacks the tokens after that."""
        delta, text = Delta(self._choice, prompt_logprobs=self.prompt_logprobs[:]), self.detokenizer
        self.prompt_logprobs = []
        for token in tokens:
            delta.tokens.append(token)
            if token not in self._eog:
                if self.logprobs:
                    self._held.append((text.seen, self.logprobs.popleft()))
                delta.pieces.append(text.feed(self._vocab.piece(token, special=token in self._visible)))
                if text.stopped_at is not None:
                    break
        if is_last and text.stopped_at is None:
            delta.pieces.append(text.feed(b"", final=True))
        # The logprobs of a stop string are never sent.
        flush = is_last and text.stopped_at is None
        while self._held and (flush or self._held[0][0] < text.released):
            delta.logprobs.append(self._held.popleft()[1])
        if text.stopped_at is not None:
            delta.outcome = Outcome("stop", text.stopped_at)
        return delta
