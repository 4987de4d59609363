import codecs
import signal
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.models import resolve
from tests.models.checkpoints import CONFIG, as_bytes, checkpoint, last_logits, random_weights, safetensors_bytes, save

TOKENS = list(range(3, 240, 5))
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def logits(path, tokens):
    with native.Model(path) as model, model.context(n_ctx=256) as context:
        return context.slot().eval(tokens)


def test_the_real_model_agrees_with_transformers(model):
    tokens = model.vocab.encode("The capital of France is")
    assert list(tokens) == [504, 3575, 282, 4649, 314]
    with model.context(n_ctx=256) as context:
        row = context.slot().eval(tokens)
    assert (row - np.logaddexp.reduce(row))[[7042, 260, 3807]] == pytest.approx([-0.7565, -1.3252, -2.4871], abs=0.35)


@pytest.mark.parametrize(
    ("dtype", "shards", "settings"),
    [
        ("F32", 1, {}),
        ("F16", 3, {"tie_word_embeddings": True, "rope_theta": 500}),
        ("BF16", 2, {"rope_scaling": LLAMA_3}),
        ("BF16", 1, {"rope_parameters": LLAMA_3 | {"rope_theta": 500}}),
        ("F32", 1, {"rope_scaling": {"type": "linear", "factor": 4}, "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_llama_cpp_matches_the_reference_forward_pass(tmp_path, cache, monkeypatch, dtype, shards, settings):
    monkeypatch.setattr("llamasrv.models.convert.checkpoint._BLOCK_VALUES", 1000)  # Many blocks to a tensor.
    save(tmp_path / "tiny", checkpoint(dtype, shards, **settings))
    assert logits(resolve("tiny:F32"), TOKENS) == pytest.approx(last_logits(CONFIG | settings, TOKENS), abs=0.03)


@pytest.mark.parametrize(("choice", "stored"), [("", "Q8_0"), (":f16", "F16"), (":BF16", "BF16"), (":q5_0", "Q5_0")])
def test_types(tmp_path, cache, choice, stored):
    save(tmp_path / "tiny", checkpoint("BF16"))
    path = resolve(f"tiny{choice}")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (stored, "F32")
    assert np.corrcoef(logits(path, TOKENS), last_logits(CONFIG, TOKENS))[0, 1] > 0.95
    assert {file.suffix for file in path.parent.iterdir()} <= {".gguf", ".lock"}


@pytest.mark.slow
def test_memory_does_not_grow_with_a_tensor(tmp_path, cache):
    save(tmp_path / "warm", checkpoint())
    resolve("warm")
    files = checkpoint("BF16", hidden_size=1024, vocab_size=24_000, num_hidden_layers=1, tie_word_embeddings=True)
    save(tmp_path / "wide", files)
    tracemalloc.start()
    resolve("wide")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1024 * 24_000 * 4 / 2


def test_a_folder_is_converted_again_when_it_changes(tmp_path, cache):
    save(tmp_path / "tiny", checkpoint())
    first = resolve("tiny")
    content, written = first.read_bytes(), first.stat().st_mtime_ns
    assert resolve(tmp_path / "tiny").stat().st_mtime_ns == written
    save(tmp_path / "tiny", checkpoint(seed=1))
    assert resolve("tiny").read_bytes() != content
    assert not first.exists()


def test_files_saved_on_windows_give_the_same_model(tmp_path, cache):
    files = checkpoint() | {"chat_template.jinja": "Grüß\ndich".encode()}
    text = {name: as_bytes(content) for name, content in files.items() if name != "model.safetensors"}
    windows = {name: codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n") for name, content in text.items()}
    clean, other = save(tmp_path / "a/tiny", files), save(tmp_path / "b/tiny", files | windows)
    assert resolve(clean).read_bytes() == resolve(other).read_bytes()


def weights_with(**changes):
    weights = random_weights(CONFIG) | changes
    return safetensors_bytes({name: values for name, values in weights.items() if values is not None})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.safetensors": weights_with()[:-9]}, "not a whole safetensors file"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"model.safetensors": None, "model.onnx": b""}, "neither model.safetensors nor"),
        ({"model.safetensors": None, "model.safetensors.index.json": {"weight_map": {"w": "b"}}}, "lacks b"),
        ({"model.safetensors": weights_with(**{"lm_head.weight": None})}, "lack lm_head.weight"),
        ({"model.safetensors": weights_with(gate=np.ones(2, "f"))}, "such as gate"),
        ({"config.json": CONFIG | {"intermediate_size": 32}}, "config.json implies"),
        ({"config.json": CONFIG | {"hidden_size": "wide"}}, "hidden_size is 'wide'"),
        ({"config.json": {"architectures": ["LlamaForCausalLM"]}}, "config.json lacks vocab_size"),
        ({"config.json": b"{"}, "not valid JSON"),
        ({"config.json": []}, "the top level"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
    ],
    ids=range(12),
)
def test_a_broken_checkpoint_gives_one_clear_error(tmp_path, cache, changes, cause):
    save(tmp_path / "tiny", {name: data for name, data in (checkpoint() | changes).items() if data is not None})
    with pytest.raises(ModelError, match=cause):
        resolve("tiny")
    assert not list(cache.rglob("*.gguf"))


def test_an_unwritable_cache_is_named(tmp_path, cache):
    save(tmp_path / "tiny", checkpoint())
    cache.write_text("a file is in the way")
    with pytest.raises(ModelError, match="Set LLAMASRV_CACHE_DIR"):
        resolve("tiny")


def start(setup=""):
    program = f"import os, resource, gguf\n{setup}\nfrom llamasrv.models import resolve\nprint(resolve('tiny'))"
    return subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_full_disk_or_a_kill_leaves_nothing_and_concurrent_processes_convert_once(tmp_path, cache):
    save(tmp_path / "tiny", checkpoint())
    assert (
        "ModelError: Cannot write" in start("resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)").communicate()[1]
    )
    assert not list(cache.rglob("*.partial"))
    killed = start("gguf.quantize = lambda *_: os.kill(os.getpid(), 9)")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert not list(cache.rglob("*.gguf"))

    outputs = [racer.communicate() for racer in [start(), start(), start()]]
    assert {out.strip() for out, _ in outputs} == {str(resolve("tiny"))}
    assert sum("Converting" in err for _, err in outputs) == 1
    assert np.corrcoef(logits(resolve("tiny"), TOKENS), last_logits(CONFIG, TOKENS))[0, 1] > 0.99
