import functools

import pytest

from llamasrv import native
from llamasrv.chat import ChatFormat


@pytest.fixture(scope="session")
def vocabs(upstream):
    """A real vocabulary by its name in llama.cpp's source."""
    load = functools.cache(lambda name: native.Model(upstream / f"models/ggml-vocab-{name}.gguf", vocab_only=True))
    return lambda name: load(name).vocab


@pytest.fixture(scope="session")
def sources(upstream):
    """A real template by its name in llama.cpp's source."""
    return lambda name: (upstream / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def formats(vocabs, sources):
    return functools.cache(lambda template, vocab: ChatFormat(vocabs(vocab), sources(template)))


@pytest.fixture(scope="session")
def smol(model):
    return ChatFormat(model.vocab, model.metadata["tokenizer.chat_template"])
