"""Makes an engine draft whatever the machine's real costs are."""

from llamasrv.engine.costs import SIZES, Prices
from llamasrv.engine.drafts import Speculation
from llamasrv.engine.drafts.drafter import Offer


def make_drafts_free(llm):
    costs = llm._engine.stepper.costs
    costs.cautious = Prices.of(1 + 0.01 * SIZES)
    costs.at = lambda depth: costs.cautious
    return llm


class Oracle:
    """Drafts six tokens of a known reply, with every fifth token of that reply wrong."""

    n_params = 0

    def __init__(self, reply):
        self.reply = [token if index % 5 != 4 else (token + 1) % 200 for index, token in enumerate(reply)]

    def offer(self, job, longest, least):
        tokens = self.reply[len(job.tokens) - job.prompt_length :][: min(6, longest)]
        return Offer([0.9] * len(tokens), lambda count: tokens[:count])

    def settle(self, job):
        pass

    def forget(self, job):
        pass


def draft_from(llm, reply):
    llm._engine.stepper.speculation = Speculation([Oracle(reply)], is_recurrent=llm.model.is_recurrent)
    return make_drafts_free(llm)
