import functools

import gguf
import pytest

from llamasrv import native
from llamasrv.chat import ChatFormat

CONTROL = [
    *("<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    *("<｜tool▁calls▁end｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "<tool_call>"),
]


def write_vocab(path, control=CONTROL):
    """A vocabulary of single bytes and the tokens `control`, whose first two are BOS and EOS."""
    characters = list(gguf.vocab.bytes_to_unicode().values())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*control, *characters, "in"])
    writer.add_token_types([gguf.TokenType.CONTROL] * len(control) + [gguf.TokenType.NORMAL] * 257)
    writer.add_token_merges(["i n"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture(scope="session")
def vocabs(upstream, tmp_path_factory):
    """Load a vocabulary by its name in llama.cpp's source, or the `synthetic` one built here."""
    synthetic = write_vocab(tmp_path_factory.mktemp("vocab") / "synthetic.gguf")

    @functools.cache
    def load(name):
        return native.Model(
            synthetic if name == "synthetic" else upstream / f"models/ggml-vocab-{name}.gguf", vocab_only=True
        )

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
    return ChatFormat(model.vocab, model.chat_template)
