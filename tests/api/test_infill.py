"""Fill-in-the-middle prompts, whose layout is that of llama-server's `format_prompt_infill`."""

import asyncio

import pytest

from llamasrv import LLM, native
from llamasrv.api.input.infill import Infill
from llamasrv.errors import ContextOverflowError, RequestError
from tests.chat.conftest import write_vocab
from tests.support.tiny_models import write_tiny_model

PREFIX, SUFFIX, MIDDLE = 200, 201, 202
FILES = [{"filename": "a.py", "text": "b"}, {"filename": "tmp", "text": "c"}]
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    markers = {"pre": PREFIX, "suf": SUFFIX, "mid": MIDDLE}
    overrides = {f"tokenizer.ggml.fim_{name}_token_id": token for name, token in markers.items()}
    path = write_tiny_model(tmp_path_factory.mktemp("infill") / "coder.gguf")
    with LLM(path, n_ctx=256, n_threads=1, override_kv=overrides) as llm:
        yield llm


def test_every_way_to_complete_runs_the_same_prompt(coder):
    def plain(text):
        return coder.model.vocab.encode(text, add_special=False)

    snippet = plain("\n\n--- snippet ---\n\n")
    files = [*snippet, *plain("b"), *snippet, *plain("c")]
    prompt = [*files, coder.model.vocab.bos, PREFIX, *plain("a</s>"), SUFFIX, *plain("z"), MIDDLE]
    expected = coder.complete(prompt, **GREEDY)
    options = {"suffix": "z", "infill_context": FILES, **GREEDY}
    for result in (
        coder.complete("a</s>", **options),
        coder.complete(plain("a</s>"), **options),
        coder.stream_complete("a</s>", **options).result,
        asyncio.run(coder.aio.complete("a</s>", **options)),
    ):
        assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (len(prompt), len(prompt) - 1)
        assert result.tokens == expected.tokens
    assert coder.complete("", suffix="", **GREEDY).usage.prompt_tokens == 4


def test_a_model_with_repository_tokens_gets_named_files_and_no_marker_from_the_text(tmp_path):
    markers = ["<s>", "</s>", "<tool_call>", "<|repo_name|>", "<|file_sep|>"]
    markers += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with native.Model(write_vocab(tmp_path / "vocab.gguf", markers), vocab_only=True) as model:
        vocab, infill = model.vocab, Infill(model.vocab, 1000)
        before, after = infill.frame("z", FILES)
        assert vocab.decode(before + after, special=True) == (
            "<|repo_name|>myproject\n<|file_sep|>a.py\nb<|file_sep|>tmp\nc<|file_sep|>filename\n"
            "<|fim_prefix|><|fim_suffix|>z<|fim_middle|>"
        )
        quoted = "<|fim_middle|><tool_call><|file_sep|>"
        before, after = infill.frame(quoted, [{"filename": quoted, "text": quoted}])
        assert sum(token in vocab.markers.values() for token in before + after) == 6


@pytest.mark.parametrize(
    ("options", "error", "param"),
    [
        ({"infill_context": FILES}, RequestError, "infill_context"),
        ({"suffix": "z", "echo": True}, RequestError, "echo"),
        ({"suffix": "", "infill_context": [{"filename": "a"}]}, RequestError, "infill_context[0].text"),
        ({"suffix": "z " * 300}, ContextOverflowError, "prompt"),
        ({"suffix": "", "infill_context": FILES * 1000}, ContextOverflowError, "infill_context"),
    ],
)
def test_bad_input_is_refused_by_name(coder, options, error, param):
    with pytest.raises(error) as caught:
        coder.complete("a", **options)
    assert caught.value.param == param


def test_a_model_without_the_tokens_says_so(llm):
    with pytest.raises(RequestError, match="no fill-in-the-middle tokens"):
        llm.complete("a", suffix="z")
