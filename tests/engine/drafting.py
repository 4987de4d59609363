"""Makes an engine draft whatever the machine's real costs are."""

from llamasrv.engine.spec import SpeculationController
from llamasrv.engine.spec.cost_model import SIZES, BatchCosts
from llamasrv.engine.spec.proposers.base import Proposal
from llamasrv.native.memory import MemoryKind


def make_drafts_free(llm):
    costs = llm._engine._stepper.runner.costs
    costs.pessimistic = BatchCosts.of(1 + 0.01 * SIZES)
    costs.at = lambda depth: costs.pessimistic
    return llm


class Oracle:
    """Drafts six tokens of a known output, with every fifth token of that output wrong."""

    n_params = 0

    def __init__(self, output):
        self.output = [token if index % 5 != 4 else (token + 1) % 200 for index, token in enumerate(output)]

    def prepare(self, sequence):
        pass

    def propose(self, sequence, max_tokens, min_prob):
        tokens = self.output[len(sequence.tokens) - sequence.prompt_length :][: min(6, max_tokens)]
        return Proposal([0.9] * len(tokens), lambda count: tokens[:count])

    def update(self, sequence):
        pass

    def forget(self, sequence):
        pass


def draft_from(llm, output):
    llm._engine._stepper.speculation = SpeculationController([Oracle(output)], MemoryKind.of(llm.model))
    return make_drafts_free(llm)
