"""Real checkpoints, by name, through llama.cpp's converter. The first run installs its environment."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from llamasrv import LLM
from llamasrv.errors import ModelError
from llamasrv.models import DEFAULT_MODEL, resolve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_the_default_model_answers_and_calls_tools():
    def population(city: str) -> int:
        """Return the number of people who live in a city."""
        return 4321 if "oslo" in city.lower() else 0

    with LLM(n_ctx=2048, temperature=0, max_tokens=64) as llm:
        assert llm.name == DEFAULT_MODEL
        assert "Paris" in llm.chat("What is the capital of France?").text
        assert "4321" in llm.run_tools("How many people live in Oslo?", tools=[population]).text.replace(",", "")


def test_a_folder_is_converted_and_quantized_without_running_its_code(tmp_path):
    wanted = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
    folder = shutil.copytree(snapshot_download("openai-community/gpt2", allow_patterns=wanted), tmp_path / "gpt2")
    (folder / "extra.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "extra.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    path = resolve(f"{folder}:Q5_K_M")
    try:
        with LLM(path, n_ctx=256) as llm:
            assert llm.complete("One, two, three, four,", max_tokens=3, temperature=0).text == " five, six"
    finally:
        shutil.rmtree(path.parents[1])
    assert not (tmp_path / "ran").exists()


def test_what_llama_cpp_cannot_run_is_named():
    with pytest.raises(ModelError, match=r"llama\.cpp cannot run .* MPNetForMaskedLM"):
        resolve("sentence-transformers/all-mpnet-base-v2")


def test_a_llama_that_our_converter_refuses_is_converted_all_the_same(tmp_path):
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    folder = shutil.copytree(source, tmp_path / "yarn")
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}
    config = json.loads((folder / "config.json").read_text()) | {"rope_scaling": yarn}
    (folder / "config.json").write_text(json.dumps(config))
    path = resolve(folder)
    try:
        with LLM(path, n_ctx=256) as llm:
            assert llm.model.metadata["llama.rope.scaling.type"] == "yarn"
            assert "Paris" in llm.chat("What is the capital of France?", max_tokens=16, temperature=0).text
    finally:
        shutil.rmtree(path.parents[1])
