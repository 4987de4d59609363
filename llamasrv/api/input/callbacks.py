"""`logits_processor` and `stopping_criteria`: the caller's functions, run by the engine before it samples a token."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.engine.request import Request
from llamasrv.errors import RequestError

Ids = NDArray[np.intc]
Logits = NDArray[np.float32]
LogitsProcessor = Callable[[Ids, Logits], Logits]
StoppingCriterion = Callable[[Ids, Logits], bool]

# A processor may force a token with +inf, which the sampler refuses. This stays finite at the lowest temperature.
MAX_LOGIT = 1e30

_waiting_engines = ContextVar[tuple[object, ...]]("waiting_engines", default=())
"""The engines whose step cannot go on until the present callback returns."""


def refuse_reentry(engine: object) -> None:
    """Raise if one of the engine's own callbacks is making a call, which would wait for itself."""
    if engine in _waiting_engines.get():
        raise RequestError("A logits_processor or stopping_criteria cannot generate with its own model.")


class Callbacks:
    """One call's functions. An exception in one ends the reply, and is kept for the caller's thread to raise."""

    def __init__(self, engine: object, logits_processor: object = None, stopping_criteria: object = None) -> None:
        refuse_reentry(engine)
        self._processors = _functions("logits_processor", logits_processor)
        self._criteria = _functions("stopping_criteria", stopping_criteria)
        self._error: BaseException | None = None
        self._context = copy_context()
        self._context.run(_waiting_engines.set, (*_waiting_engines.get(), engine))

    def __bool__(self) -> bool:
        return bool(self._processors or self._criteria)

    def attach(self, request: Request, eog: Collection[int]) -> Request:
        """Return `request` with these functions run before each of its tokens is sampled."""
        if not self:
            return request
        return replace(request, constraint=partial(CallbackConstraint, self, request, eog), edits_logits=True)

    def run(self, input_ids: Ids, logits: Logits) -> bool:
        """Process `logits` in place, and return whether to go on generating."""
        try:
            return self._error is None and self._context.run(self._run, input_ids, logits)
        except BaseException as error:  # SystemExit would stop the engine.
            self._error = error
            return False

    def raise_error(self) -> None:
        """Raise what one of the functions raised, if any did."""
        if self._error is not None:
            raise self._error

    def _run(self, input_ids: Ids, logits: Logits) -> bool:
        # The functions get copies, since they may keep their arguments and `logits` is llama.cpp's memory.
        scores = logits.copy()
        for processor in self._processors:
            scores = _checked_scores(processor(input_ids, scores), logits.size)
        # Every criterion is called, even after one has said to stop, since a criterion may count its calls.
        verdicts = [criterion(input_ids, logits.copy()) for criterion in self._criteria]
        if any(verdicts):
            return False
        np.minimum(scores, MAX_LOGIT, out=logits)
        return True


class CallbackConstraint(Constraint):
    """A `Constraint` that runs the callbacks, and then the request's own grammar if it has one.

    It offers no choices to score, since the callbacks could not see the logits of their branches.
    """

    def __init__(self, callbacks: Callbacks, request: Request, eog: Collection[int]) -> None:
        self._callbacks = callbacks
        self._grammar: Constraint | None = request.constraint() if request.constraint else None
        self._eog = list(eog)
        self._length = len(request.prompt.tokens)
        self._tokens = np.empty(self._length + request.max_tokens, np.intc)
        self._tokens[: self._length] = request.prompt.tokens

    def allowed(self, tokens: Sequence[int]) -> int:
        return self._grammar.allowed(tokens) if self._grammar else len(tokens)

    def prepare(self) -> None:
        if self._grammar:
            self._grammar.prepare()

    def mask(self, logits: Logits, keep: int) -> None:
        if not self._callbacks.run(self._tokens[: self._length], logits):
            logits.fill(-np.inf)
            logits[self._eog] = 0
        elif self._grammar:
            self._grammar.mask(logits, keep)

    def accept(self, token: int) -> None:
        self._tokens[self._length] = token
        self._length += 1
        if self._grammar:
            self._grammar.accept(token)

    def forced(self) -> list[int]:
        """Force nothing, so that the callbacks see every token."""
        return []

    def finished(self) -> bool:
        return self._grammar is not None and self._grammar.finished()


def _functions(name: str, given: Any) -> list[Any]:
    functions = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, functions)):
        raise RequestError(f"{name} must be a function of input_ids and logits, or a list of those.", name)
    return functions


def _checked_scores(returned: Any, n_vocab: int) -> Logits:
    if np.shape(returned) not in ((n_vocab,), (1, n_vocab)):
        found = "None" if returned is None else f"shape {np.shape(returned)}"
        raise RequestError(f"A logits_processor must return {n_vocab} logits, not {found}.", "logits_processor")
    scores = np.array(returned, np.float32).reshape(n_vocab)
    if not scores.max() > -np.inf:
        raise RequestError("A logits_processor returned NaN, or -inf for every token.", "logits_processor")
    return scores
