"""Sets up the filling of the token recycling table, from the `fill_table` option."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path

from llamasrv.api.options import LLMOptions
from llamasrv.chat import ChatFormat, ChatOptions
from llamasrv.engine.request import Prompt, Request
from llamasrv.engine.spec.proposers.recycling import SHARED_SCOPE, RecyclingProposer
from llamasrv.engine.step import Stepper
from llamasrv.engine.table_filler import TableFiller
from llamasrv.errors import RequestError
from llamasrv.native.sampler import BatchSampler

PROMPTS = Path(__file__).with_name("fill_prompts.toml")
REPLY_TOKENS = 192


def table_filler(stepper: Stepper, chat_format: ChatFormat, options: LLMOptions) -> TableFiller | None:
    """Return what fills the table, unless the option says never. An idle engine fills it only where that pays."""
    mode, speculation = options["fill_table"], stepper.speculation
    proposers = speculation.proposers if speculation else []
    proposer = next((proposer for proposer in proposers if isinstance(proposer, RecyclingProposer)), None)
    if mode == "now" and not proposer:
        raise RequestError("fill_table is now, but draft does not include recycle.", "fill_table")
    if not (speculation and proposer) or mode in (None, "never"):
        return None
    # Its tokens are too uncertain for a second token that costs much, or beside a drafter that does better.
    is_cheap = stepper.runner.on_gpu or stepper.runner.has_own_matmul
    if mode == "idle" and (speculation.models or stepper.scheduler.kv_cache.drafts_need_checkpoints or not is_cheap):
        return None
    vocab = stepper.context.model.vocab
    sampler = cache(lambda: BatchSampler(vocab))

    def request(number: int) -> Request:
        text = prompt(number)
        # A model that thinks should write answers too, and would spend all of a short reply on thinking.
        variables = {"enable_thinking": number % 2 == 0}
        try:
            tokens = chat_format.prepare(
                [{"role": "user", "content": text}], ChatOptions(chat_template_kwargs=variables)
            ).tokens
        except RequestError:  # A base model has no chat template.
            tokens = vocab.encode(text)
        return Request(Prompt(tokens), sampler(), None, REPLY_TOKENS, scope=SHARED_SCOPE)

    return TableFiller(stepper, proposer, request, is_polite=mode == "idle")


def prompt(number: int) -> str:
    """Return one of the prompts. The lists' lengths have no common factor, so each pair comes once before any twice."""
    forms, topics = _lists()
    return forms[number % len(forms)].format(topics[number % len(topics)])


@cache
def _lists() -> tuple[list[str], list[str]]:
    lists = tomllib.loads(PROMPTS.read_text(encoding="utf-8"))
    return lists["forms"], lists["topics"]
