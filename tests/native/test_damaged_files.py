"""Damaged GGUF files raise errors instead of aborting. A failure here may crash pytest itself."""

import math
import subprocess
import sys
import threading
from contextlib import suppress

import gguf
import pytest
from gguf import GGUFValueType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import LLM, native
from llamasrv.errors import LlamasrvError, ModelError
from llamasrv.models import resolve
from llamasrv.native.devices import machine
from llamasrv.native.runtime.abort_guard import MAX_ABORTS_PER_LOAD
from tests.models.checkpoints import checkpoint, save
from tests.support.plans import card, planned

ABSENT_KEYS = ["expert_count", "expert_used_count", "attention.sliding_window", "pooling_type", "nextn_predict_layers"]


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    save(folder / "checkpoint", checkpoint())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMASRV_CACHE_DIR", str(folder))
        return resolve(folder / "checkpoint")


@pytest.fixture(scope="module")
def reader(intact):
    return gguf.GGUFReader(intact)


@pytest.fixture(scope="module")
def fields(reader):
    return {name: (f.contents(), *f.types) for name, f in reader.fields.items() if not name.startswith("GGUF.")}


def rewritten(reader, fields, path):
    path.unlink(missing_ok=True)  # An aborted load may still have the old file mapped.
    writer = gguf.GGUFWriter(path, "llama")
    writer.kv_data[0].clear()
    for name, field in fields.items():
        if field:
            writer.add_key_value(name, *field)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def unusual_values(field):
    yield from [None, ("x", Type.STRING), ([1, 2], Type.ARRAY, Type.INT32)]
    if not field or field[1] == Type.UINT32:
        yield from ((value, Type.UINT32) for value in (0, 1, 3, 1000, 2**32 - 1))
    elif field[1] == Type.FLOAT32:
        yield from ((value, Type.FLOAT32) for value in (0, -1, math.nan, math.inf))
    elif field[1] == Type.ARRAY:
        yield from ((values, *field[1:]) for values in (field[0][:1], field[0][:1] * len(field[0]), field[0] * 2))


def loads_and_runs(path):
    with suppress(LlamasrvError):
        planned(path, card(8))
    try:
        with native.Model(path) as model, model.context(n_ctx=32, n_threads=1) as context:
            context.slot().eval(model.vocab.encode("héllo\n") or [0])
    except LlamasrvError:
        return False
    return True


def test_a_file_cut_anywhere_is_refused(intact, reader, tmp_path):
    data, cut = intact.read_bytes(), tmp_path / "cut.gguf"

    @settings(max_examples=150)
    @given(st.integers(0, reader.data_offset) | st.integers(0, len(data) - 1))
    def refused(length):
        cut.write_bytes(data[:length])
        with pytest.raises(ModelError, match=r"Cannot load .*cut\.gguf: \w"):
            native.Model(cut)

    refused()


@pytest.mark.slow
def test_odd_metadata_runs_or_is_refused(intact, reader, fields, tmp_path):
    every = fields | {f"llama.{key}": None for key in ABSENT_KEYS} | {"general.alignment": None, "split.count": None}
    outcomes = [
        loads_and_runs(rewritten(reader, fields | {name: odd}, tmp_path / "odd.gguf"))
        for name, field in every.items()
        for odd in unusual_values(field)
    ]
    assert outcomes.count(False) > 50
    assert loads_and_runs(intact)


@pytest.mark.parametrize(
    ("name", "field", "cause"),
    [
        ("llama.block_count", (0, Type.UINT32), "n_layer_all > 0"),
        ("llama.expert_count", (3, Type.UINT32), "n_expert_used"),
        ("llama.attention.layer_norm_rms_epsilon", (-1, Type.FLOAT32), "layer_norm_rms_epsilon is -1"),
        ("tokenizer.ggml.model", ("llama", Type.STRING), "lacks the byte tokens"),
    ],
)
def test_the_error_names_what_llama_cpp_would_abort_on(reader, fields, tmp_path, name, field, cause):
    with pytest.raises(ModelError, match=f"{cause}.*download or convert it again"):
        LLM(rewritten(reader, fields | {name: field}, tmp_path / "odd.gguf"))


def test_retrying_a_load_that_aborts_leaks_no_more_threads_and_a_mended_file_loads(reader, fields, tmp_path):
    path = rewritten(reader, fields | {"llama.block_count": (0, Type.UINT32)}, tmp_path / "odd.gguf")
    before = set(threading.enumerate())
    for _ in range(10):
        with pytest.raises(ModelError, match="n_layer_all > 0"):
            native.Model(path)
    assert len(set(threading.enumerate()) - before) == MAX_ABORTS_PER_LOAD
    assert loads_and_runs(rewritten(reader, fields, path))


def test_the_process_exits_cleanly_after_a_failed_assertion(reader, fields, tmp_path):
    path = rewritten(reader, fields | {"llama.block_count": (0, Type.UINT32)}, tmp_path / "odd.gguf")
    command = [sys.executable, "-m", "llamasrv.server", "--port", "0", "--model", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr


def test_a_real_sentencepiece_vocabulary_passes(upstream):
    with native.Model(upstream / "models" / "ggml-vocab-llama-spm.gguf", vocab_only=True) as model:
        assert model.vocab.decode(model.vocab.encode("🦙")) == "🦙"


def test_weights_that_cannot_fit_are_refused_with_the_figures(model_path, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2**20)
    monkeypatch.setattr(machine, "gpus", list)
    with pytest.raises(ModelError, match=r"take 0\.1 GiB, but only 0\.0 GiB"):
        LLM(model_path)
