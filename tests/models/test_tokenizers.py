"""Each kind of tokenizer is converted, and then run by llama.cpp."""

import functools

import pytest
from gguf import GGUFReader

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.models import resolve
from tests.models.checkpoints import BYTE_LEVEL, byte_tokenizer, checkpoint, save

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPACES = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}


@pytest.fixture
def convert(tmp_path, cache):
    def convert(tokenizer=None, files=None, **settings):
        base = checkpoint(num_hidden_layers=1, tie_word_embeddings=True, **settings)
        changed = {"tokenizer.json": byte_tokenizer() | (tokenizer or {})}
        return native.Model(resolve(save(tmp_path / "tiny", base | changed | (files or {}))), vocab_only=True)

    return convert


def split(pattern):
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [words, BYTE_LEVEL | {"use_regex": False}]}


def starts_with(token):
    single = [{"SpecialToken": {"id": token}}, {"Sequence": {"id": "A"}}]
    return {"type": "Sequence", "processors": [BYTE_LEVEL, {"type": "TemplateProcessing", "single": single}]}


def sentencepiece(pieces, merges):
    tokens = ["<unk>", "<s>", "<stop>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocab = {text: token for token, text in enumerate(tokens)}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
        "added_tokens": [{"id": token, "content": tokens[token], "special": True} for token in range(3)],
        "normalizer": SPACES,
        "pre_tokenizer": None,
        "post_processor": starts_with("<s>"),
    }


def test_bos_is_added_only_if_the_tokenizer_adds_it(convert):
    assert convert().vocab.encode("abc") == [256, 99]
    assert convert({"post_processor": starts_with("<s>")}).vocab.encode("abc") == [257, 256, 99]


def test_special_tokens_and_every_listed_eog_token(convert):
    vocab = convert(files={"generation_config.json": {"eos_token_id": [259, 258]}}).vocab
    assert (vocab.size, vocab.eos, vocab.eog) == (264, 258, {258, 259})
    assert vocab.decode([257, 97, 260]) == "a<note>"


def test_chat_templates(convert):
    assert convert().chat_template == "Hi"
    named = [{"name": "tool_use", "template": "Tools"}, {"name": "default", "template": "Plain"}]
    model = convert(files={"tokenizer_config.json": {"eos_token": "<stop>", "chat_template": named}})
    assert (model.chat_template, model.metadata["tokenizer.chat_template.tool_use"]) == ("Plain", "Tools")
    files = {"tokenizer_config.json": {"eos_token": "<stop>"}, "chat_template.json": {"chat_template": "From JSON"}}
    assert convert(files=files).chat_template == "From JSON"
    assert convert(files={"chat_template.jinja": b"From a file"}).chat_template == "From a file"


def test_a_word_in_llama_3s_vocabulary_skips_the_merges(convert):
    model = byte_tokenizer()["model"]
    model["vocab"]["123"] = 261
    for ignore_merges, expected in ((True, [261, 52]), (False, [49, 50, 51, 52])):
        tokenizer = {"model": model | {"ignore_merges": ignore_merges}, "pre_tokenizer": split(LLAMA_3_WORDS)}
        assert convert(tokenizer).vocab.encode("1234") == expected


def test_byte_fallback_follows_the_merges_not_the_ids(convert):
    vocab = convert(sentencepiece(["▁", "a", "b", "ab", "ba"], ["b a", "a b"])).vocab
    assert vocab.encode("aba é") == [1, 259, 260, 263, 259, 3 + 0xC3, 3 + 0xA9]


@pytest.mark.parametrize(
    ("tokenizer", "cause"),
    [
        ({"post_processor": {"type": "RobertaProcessing"}}, "frames text in an unknown way"),
        ({"post_processor": starts_with("<absent>")}, "frames text in an unknown way"),
        ({"added_tokens": []}, "names an EOS token"),
        (sentencepiece(["▁", "a", "b", "ab", "ba"], ["a b"]), "does not build 'ba'"),
        (sentencepiece(["▁"], []) | {"normalizer": None}, "does not treat spaces"),
    ],
    ids=range(5),
)
def test_what_llama_cpp_would_tokenize_differently_is_refused(convert, tokenizer, cause):
    with pytest.raises(ModelError, match=cause):
        convert(tokenizer)


@pytest.mark.parametrize(
    ("tokenizer", "settings", "cause"),
    [
        ({"pre_tokenizer": split(r"\w+")}, {}, "pre-tokenizer is not a known one"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, {}, "pre-tokenizer is not a known one"),
        ({"normalizer": {"type": "Lowercase"}}, {}, "normalizes text with Lowercase"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0]]}}, {}, "is Unigram, not BPE"),
        ({}, {"quantization_config": {"quant_method": "gptq"}}, "already quantized, with gptq"),
        ({}, {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "YaRN"),
    ],
    ids=range(6),
)
def test_what_our_converter_lacks_goes_to_llama_cpps(convert, monkeypatch, capsys, tokenizer, settings, cause):
    monkeypatch.setattr("llamasrv.models.convert.upstream.known_architectures", lambda: (set(), set()))
    with pytest.raises(ModelError, match=r"llama\.cpp cannot run"):
        convert(tokenizer, **settings)
    assert cause in " ".join(capsys.readouterr().err.split())


@functools.cache
def real(path, key):
    return GGUFReader(path).fields[f"tokenizer.ggml.{key}"].contents()


def assert_upstream_cases(vocab, path):
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        [int(token) for token in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [vocab.encode(text, add_special=False) for text in texts] == expected


@pytest.mark.slow
def test_llama_2s_real_vocabulary(convert, upstream):
    path = upstream / "models/ggml-vocab-llama-spm.gguf"
    pieces = real(path, "tokens")[259:]
    scores = dict(zip(pieces, real(path, "scores")[259:], strict=True))
    cuts = [
        (text[:cut], text[cut:])
        for text in sorted(pieces, key=lambda text: -scores[text])
        for cut in range(1, len(text))
    ]
    merges = [cut for cut in cuts if cut[0] in scores and cut[1] in scores]
    assert_upstream_cases(convert(sentencepiece(pieces, merges), vocab_size=32000).vocab, path)


@pytest.mark.slow
def test_llama_3s_real_vocabulary(convert, upstream):
    path = upstream / "models/ggml-vocab-llama-bpe.gguf"
    vocab = {text: token for token, text in enumerate(real(path, "tokens")[:128000])}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocab, "merges": real(path, "merges"), "ignore_merges": True},
        "added_tokens": [{"id": 128000, "content": "<stop>", "special": True}],
        "pre_tokenizer": split(LLAMA_3_WORDS),
    }
    assert_upstream_cases(convert(tokenizer, vocab_size=128256).vocab, path)
