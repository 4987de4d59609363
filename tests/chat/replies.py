"""Stands in for the engine: runs a constraint over tokens, and collects a parser's events."""

import json
from dataclasses import dataclass, field

import numpy as np

from llamasrv import native
from llamasrv.chat import ReasoningDelta, TextDelta


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)

    @property
    def decoded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(turn, chunks):
    parser, reply, ids = turn.parser(), Reply(), set()
    for event in [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish():
        if isinstance(event, TextDelta):
            reply.text += event.text
        elif isinstance(event, ReasoningDelta):
            reply.reasoning += event.text
        elif event.index == len(reply.calls):
            assert event.id not in {None, *ids}
            ids.add(event.id)
            reply.calls.append([event.name, event.arguments])
        else:
            assert (event.index, event.id, event.name) == (len(reply.calls) - 1, None, None)
            reply.calls[-1][1] += event.arguments
    return reply


def encode(vocab, text):
    """The tokens of `text` in the middle of a reply, where SentencePiece adds no space."""
    lead = vocab.encode("\x02", add_special=False)
    return vocab.encode("\x02" + text, add_special=False, parse_special=True)[len(lead) :]


def accepts(make, vocab, text):
    """Whether `text` is a whole reply under the constraint."""
    constraint = make()
    for token in encode(vocab, text):
        if not constraint.allowed([token]):
            return False
        constraint.accept(token)
    return constraint.allowed([min(vocab.eog)]) == 1


def generate(make, vocab, seed=0, prefer="", limit=400):
    """Sample random tokens under a constraint, with a bias towards ending and towards the texts in `prefer`.

    Return None if generation has not ended by the limit.
    """
    constraint, random, tokens = make(), np.random.default_rng(seed), []
    preferred = [*vocab.eog, *(token for text in prefer for token in encode(vocab, text))]
    while len(tokens) < limit:
        if constraint.finished():
            return tokens
        if not (step := constraint.forced()):
            logits = random.random(vocab.size, np.float32)
            logits[preferred] += random.random(len(preferred), np.float32) - 0.2
            constraint.mask(logits, 1)
            step = [int(logits.argmax())]
            assert np.isfinite(logits[step[0]])
        for token in step:
            assert constraint.allowed([token]) == 1
            if token in vocab.eog:
                return tokens
            constraint.accept(token)
            tokens.append(token)
    return None


def visible_text(turn, vocab, tokens):
    """The text that the engine gives the parser."""
    hidden = {token for token in tokens if vocab.attributes(token) & native.raw.LLAMA_TOKEN_ATTR_CONTROL} - turn.visible
    return b"".join(vocab.piece(token) for token in tokens if token not in hidden).decode()
