"""Makes an engine draft whatever the machine's real costs are."""

from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.cost_model import SIZES, BatchCosts
from llamasrv.engine.spec.proposers.base import Proposal, Proposer


def make_drafts_free(llm):
    stepper = llm.runtime.engine._stepper
    # On a GPU the engine would hold one width, and not draft whatever is proposed.
    stepper.speculation = stepper.speculation and SpeculationController(stepper.speculation.proposers)
    costs = stepper.runner.costs
    costs.pessimistic = BatchCosts.of(1 + 0.01 * SIZES)
    costs.at = lambda depth: costs.pessimistic
    for proposer in stepper.speculation.models if stepper.speculation else ():
        proposer._pass_cost, proposer._record_cost = 1e-4, lambda _: None
    return llm


def always_draft(llm, length):
    """Make the drafter draft `length` tokens at each step, as llama-server's do."""
    [proposer] = make_drafts_free(llm).runtime.engine._stepper.speculation.models
    proposer.max_tokens = length
    proposer._acceptance.estimate = proposer._calibration.estimate = lambda *_: 0.99
    return llm


class Oracle(Proposer):
    """Drafts six tokens of a known output, with every fifth token of that output wrong.

    With several outputs, by prompt, each is wrong in other places.
    """

    def __init__(self, output):
        self.outputs = output if isinstance(output, dict) else {None: output}

    def propose(self, sequence, max_tokens, min_prob):
        prompt = None if None in self.outputs else tuple(sequence.tokens[: sequence.prompt_length])
        period = 5 + list(self.outputs).index(prompt)
        output = [t if i % period != 4 else (t + 1) % 200 for i, t in enumerate(self.outputs[prompt])]
        tokens = output[len(sequence.tokens) - sequence.prompt_length :][: min(6, max_tokens)]
        return Proposal(tokens, [0.9] * len(tokens))


def draft_from(llm, output):
    llm.runtime.engine._stepper.speculation = SpeculationController([Oracle(output)])
    return make_drafts_free(llm)
