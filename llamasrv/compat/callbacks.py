"""llama-cpp-python's lists of logits processors and of stopping criteria."""

from __future__ import annotations

from llamasrv.api.input.callbacks import Ids, Logits, LogitsProcessor, StoppingCriterion


class LogitsProcessorList(list[LogitsProcessor]):
    """Functions of the tokens so far and the logits. Each returns the logits for the next."""

    def __call__(self, input_ids: Ids, scores: Logits) -> Logits:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriterion]):
    """Functions of the tokens so far and the logits. Generation stops when any returns true."""

    def __call__(self, input_ids: Ids, logits: Logits) -> bool:
        # Every criterion is called, even after one has said to stop, since a criterion may count its calls.
        verdicts = [criterion(input_ids, logits) for criterion in self]
        return any(verdicts)
