import json

import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from llamasrv import LLM, _disk_store, native
from llamasrv.chat import ChatFormat, PromptOptions
from llamasrv.compat import Llama, LlamaDiskCache, LlamaGrammar, LlamaPromptLookupDecoding, LlamaRAMCache
from llamasrv.compat.formats import TEMPLATES
from llamasrv.errors import ClosedError, RequestError
from tests.conftest import SMALL_MODEL
from tests.server.forcing import HELLO, OSLO, WEATHER
from tests.support.tiny_models import write_tiny_adapter, write_tiny_model

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def llama(model_path):
    usual = {"n_gpu_layers": 0, "verbose": False, "use_mlock": False, "rope_freq_base": 0.0, "lora_path": None}
    llama = Llama(model_path=str(model_path), n_ctx=512, seed=1, chat_format="chatml", type_k=1, **usual)
    yield llama
    llama.close()


def test_a_completion_with_and_without_streaming(llama):
    ask = {"max_tokens": 32, "stop": ["."], "echo": True, "temperature": 0}
    whole, chunks = llama(PROMPT, **ask), list(llama.create_completion(PROMPT, stream=True, **ask))
    assert whole["choices"] == [{"index": 0, "text": f"{PROMPT} Paris", "logprobs": None, "finish_reason": "stop"}]
    assert (whole["object"], whole["model"], whole["usage"]["prompt_tokens"]) == (
        "text_completion",
        llama.model_path,
        5,
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == f"{PROMPT} Paris"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_logprobs_count_offsets_from_the_prompts_start(llama):
    scores = llama(PROMPT, max_tokens=2, logprobs=2, temperature=0)["choices"][0]["logprobs"]
    assert (scores["tokens"][0], scores["text_offset"]) == (" Paris", [len(PROMPT), len(PROMPT) + 6])
    assert scores["top_logprobs"][0][" Paris"] == scores["token_logprobs"][0]


def test_a_seed_fixes_a_series_of_different_replies(llama):
    def series():
        llama.set_seed(7)
        return [llama("a", max_tokens=3, temperature=3, top_k=0, min_p=0)["choices"][0]["text"] for _ in range(2)]

    first = series()
    assert first == series()
    assert first[0] != first[1]


def test_a_chat_with_and_without_streaming(llama):
    ask = {"response_format": {"type": "json_object", "schema": OSLO}, "max_tokens": -1, "logprobs": True}
    whole = ChatCompletion.model_validate(llama.create_chat_completion(messages=HELLO, **ask)).choices[0]
    chunks = map(ChatCompletionChunk.model_validate, llama.create_chat_completion(HELLO, stream=True, **ask))
    assert json.loads(whole.message.content) == {"city": "Oslo"}
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == {"city": "Oslo"}
    assert "".join(entry.token for entry in whole.logprobs.content) == whole.message.content


def test_a_tool_call_with_and_without_streaming(llama):
    ask = {
        "tools": [{"type": "function", "function": WEATHER}],
        "tool_choice": {"type": "function", "function": WEATHER},
    }
    (call,) = llama.create_chat_completion(HELLO, **ask)["choices"][0]["message"]["tool_calls"]
    chunks = map(ChatCompletionChunk.model_validate, llama.create_chat_completion(HELLO, stream=True, **ask))
    streamed = "".join(part.function.arguments for chunk in chunks for part in chunk.choices[0].delta.tool_calls or [])
    assert json.loads(call["function"]["arguments"]) == json.loads(streamed) == {"city": "Oslo"}


def test_grammars(llama, tmp_path):
    saved = tmp_path / "yes.gbnf"
    saved.write_bytes(b'\xef\xbb\xbfroot ::= word\r\n\r\nword ::= "yes"\r\n')
    for grammar, text in [
        (LlamaGrammar.from_string('root ::= "no"', verbose=False), "no"),
        (LlamaGrammar.from_file(saved), "yes"),
        (LlamaGrammar.from_json_schema('{"const": 12}'), "12"),
    ]:
        assert llama("a", grammar=grammar)["choices"][0]["text"] == text


def test_tokens_are_bytes_and_need_no_weights():
    llama = Llama.from_pretrained(repo_id=SMALL_MODEL, vocab_only=True, verbose=False)
    tokens = llama.tokenize("🦙 x".encode())
    assert b"".join(llama.detokenize([token]) for token in tokens) == llama.detokenize(tokens) == "🦙 x".encode()
    assert llama.tokenize(b"<|im_end|>", special=True) == [llama.token_eos()] != llama.tokenize(b"<|im_end|>")
    assert (llama.n_vocab(), llama.metadata["general.architecture"]) == (49152, "llama")
    with pytest.raises(RequestError, match="cannot generate"):
        llama("a")
    llama.close()
    with pytest.raises(ClosedError):
        llama.tokenize(b"a")


def test_embeddings_are_not_normalized_unless_asked():
    llama = Llama("sentence-transformers/all-MiniLM-L6-v2", embedding=True, n_ctx=32)
    reply = llama.create_embedding("a")
    (raw,) = (item["embedding"] for item in reply["data"])
    assert (len(raw), reply["usage"]["total_tokens"]) == (llama.n_embd(), 3)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(llama.embed(["a"], normalize=True), [raw / np.linalg.norm(raw)], atol=1e-6)
    assert llama.embed("a " * 999, truncate=True, return_count=True)[1] == llama.n_ctx()
    with pytest.raises(ValueError, match="maximum context length"):
        llama.embed("a " * 999)
    llama.close()


@pytest.mark.parametrize(
    "setting",
    [{"lora_base": "a"}, {"numa": True}, {"chat_format": "snoozy"}, {"n_cxt": 1}, {"type_k": 99}],
)
def test_settings_that_are_unsupported_are_refused_by_name(model_path, setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        Llama(model_path, **setting)


@pytest.mark.parametrize("argument", [{"functions": [WEATHER]}, {"tfs_z": 0.9}, {"suffix": "a"}, {"grammar": "a"}])
def test_arguments_that_are_unsupported_are_refused_by_name(llama, argument):
    with pytest.raises(RequestError, match=next(iter(argument))):
        llama("a", **argument)


def test_lora_path_is_always_on_at_its_scale(tiny, tmp_path):
    write_tiny_adapter(adapter := tmp_path / "a.gguf", tiny())
    llama = Llama(tiny(), lora_path=str(adapter), lora_scale=0.5, split_mode=1, main_gpu=0, tensor_split=None)
    found = llama("abc", max_tokens=1, logprobs=0, temperature=0)["choices"][0]["logprobs"]["token_logprobs"][0]
    llama.close()
    with LLM(tiny(), lora={"a": str(adapter)}) as llm:
        ask = {"max_tokens": 1, "logprobs": 0, "temperature": 0, "lora": "a"}
        half, whole = (llm.complete("abc", lora_scale=scale, **ask).logprobs[0].logprob for scale in (0.5, 1))
    assert found == pytest.approx(half, abs=1e-3) != whole


def test_the_tokenizer_parses_special_tokens_and_takes_text(llama):
    tokenizer = llama.tokenizer()
    assert tokenizer.encode("<|im_end|>") == tokenizer.tokenize(b"<|im_end|>") == [llama.token_eos()]
    assert tokenizer.decode(tokenizer.encode("é<|im_end|>")) == "é"


def test_rope_settings_overrides_and_a_suffix_reach_the_model(tiny):
    markers = {f"tokenizer.ggml.fim_{name}_token_id": 3 + i for i, name in enumerate(("pre", "suf", "mid"))}
    rope = {"rope_freq_scale": 0.25, "yarn_orig_ctx": 64, "yarn_beta_fast": 4.0}
    overrides = {"general.name": "int:1", "tokenizer.ggml.add_bos_token": False, **markers}
    ask = {"suffix": "def", "max_tokens": 1, "logprobs": 0, "temperature": 0}
    llama = Llama(tiny(), n_threads=1, rope_scaling_type=2, kv_overrides=overrides, **rope)
    (found,) = llama("abc", **ask)["choices"][0]["logprobs"]["token_logprobs"]
    assert (llama.metadata["general.name"], llama.save_state().input_ids[[0, -1]].tolist()) == ("int:1", [3, 5])
    llama.close()
    with LLM(tiny(), n_threads=1, rope_scaling="yarn", override_kv=overrides | {"general.name": "a"}, **rope) as llm:
        assert found == pytest.approx(llm.complete("abc", **ask).logprobs[0].logprob, abs=1e-4)


LANGCHAIN = {"n_parts": -1, "f16_kv": True, "n_ctx": 512, "seed": -1, "n_threads": 1}


@pytest.mark.parametrize(("n_batch", "base", "expected"), [(8, 10000.0, (512, None)), (16, 20000, (16, 20000))])
def test_langchains_defaults_leave_the_models_own_values(tmp_path, n_batch, base, expected):
    path = write_tiny_model(tmp_path / "a.gguf", metadata={"llama.rope.freq_base": 500000.0})
    llama = Llama(path, n_batch=n_batch, rope_freq_base=base, rope_freq_scale=1.0, **LANGCHAIN)
    assert (llama.context_params.n_batch, llama._backend.options["rope_freq_base"]) == expected
    assert llama._backend.options["rope_freq_scale"] is None
    llama.close()


def test_langchains_embeddings_are_cut_to_the_models_length_with_a_warning(tiny, caplog):
    overrides = {"llama.context_length": 256}
    llama = Llama(tiny(), embedding=True, pooling_type=1, device="cpu", kv_overrides=overrides, **LANGCHAIN)
    assert llama.create_embedding(["a" * 999])["usage"]["total_tokens"] == llama.context_params.n_ctx == 256
    assert "first 256 tokens" in caplog.text
    llama.close()


def test_langchains_forms_of_tool_choice(llama):
    ask = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    (call,) = llama.create_chat_completion(HELLO, tool_choice="weather", **ask)["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "weather"
    assert llama.create_chat_completion(HELLO, tool_choice=False, max_tokens=1, **ask)["choices"]


def test_missing_methods_say_what_to_use(llama):
    with pytest.raises(AttributeError, match=r"llamasrv\.native"):
        llama.eval([1])


@pytest.mark.parametrize(
    ("name", "vocabulary", "prompt"),
    [
        ("llama-2", "llama-spm", "<s> [INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s> [INST] U [/INST]"),
        ("mistral-instruct", "llama-spm", "<s> [INST] S\n\nU [/INST]A</s> [INST] U [/INST]"),
        (
            "llama-3",
            "llama-bpe",
            "<|begin_of_text|>"
            + "".join(
                f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>"
                for role, text in [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "U")]
            )
            + "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "gemma",
            "gemma-4",
            "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nU<end_of_turn>\n<start_of_turn>model\n",
        ),
    ],
)
@pytest.mark.slow
def test_chat_formats(upstream, name, vocabulary, prompt):
    chat = [{"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant", "user")]
    with native.Model(upstream / "models" / f"ggml-vocab-{vocabulary}.gguf", vocab_only=True) as model:
        tokens = ChatFormat(model.vocab, TEMPLATES[name]).prepare(chat, PromptOptions()).tokens
        assert model.vocab.decode(tokens, special=True) == prompt


def test_a_disk_cache_outlives_its_llama(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    llama = Llama(tiny(), n_ctx=1024, draft_model=LlamaPromptLookupDecoding(num_pred_tokens=2))
    llama.set_cache(LlamaRAMCache())
    with pytest.raises(RequestError, match="no cache of your own"):
        llama.set_cache({})
    llama.set_cache(LlamaDiskCache(capacity_bytes=2**26))
    llama("abc" * 300, max_tokens=1)
    llama.close()
    assert _disk_store.entries(_disk_store.model_folder(tiny()))
