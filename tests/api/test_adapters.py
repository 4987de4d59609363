"""A LoRA adapter against the same weights merged, alone and among requests for other adapters."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from llamasrv import LLM, Stream
from llamasrv.errors import ModelError, RequestError
from tests.support.tiny_models import LORA_ALPHA, LORA_RANK, lora_pairs, write_tiny_adapter, write_tiny_model

PROMPT = random.Random(0).choices(range(3, 280), k=150)
REPLY = {"max_tokens": 40, "temperature": 0, "logprobs": 0, "ignore_eos": True}
SMALL = {"n_ctx": 2048, "n_batch": 64, "n_threads": 1}
SEEDS = {"red": 1, "blue": 2}


@pytest.fixture(scope="module", params=["attention", "recurrent"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def files(tiny, kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: write_tiny_adapter(folder / f"{name}.gguf", tiny(kind), seed) for name, seed in SEEDS.items()}


@pytest.fixture(scope="module")
def assert_as_merged(tiny, kind, tmp_path_factory):
    @cache
    def merged(name, scale):
        pairs = lora_pairs(tiny(kind), SEEDS[name]) if name else {}
        deltas = {weight: scale * LORA_ALPHA / LORA_RANK * b @ a for weight, (a, b) in pairs.items()}
        return write_tiny_model(tmp_path_factory.mktemp("merged") / "model.gguf", kind, deltas=deltas)

    def check(result, name, scale=1):
        with LLM(merged(name, scale), draft="none", **SMALL) as llm:
            scored = llm.complete(PROMPT + result.tokens, echo=True, logprobs=0, max_tokens=0).logprobs
        expected = [entry.logprob for entry in scored[len(PROMPT) :]]
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=0.02)

    return check


def test_each_adapter_and_scale_has_prefixes_of_its_own(tiny, kind, files, assert_as_merged):
    settings = [(None, None), ("red", None), ("blue", None), ("red", -0.5)]
    with LLM(tiny(kind), lora=files, **SMALL) as llm:
        first, again = ([llm.complete(PROMPT, lora=n, lora_scale=s, **REPLY) for n, s in settings] for _ in range(2))
    assert len({tuple(result.tokens) for result in first}) == len(settings)
    assert [result.usage.cached_tokens for result in first] == [0] * len(settings)
    assert all(result.usage.cached_tokens > 100 for result in again)
    for result, (name, scale) in zip(first + again, settings * 2, strict=True):
        assert_as_merged(result, name, scale or 1)


def test_adapters_alternate_when_they_run_at_once(tiny, kind, files, assert_as_merged):
    names, steps = [None, "red", "blue", "red"], []
    with LLM(tiny(kind), lora=files, draft="none", **SMALL) as llm, llm.runtime.engine.observed(steps.append):
        processors = [llm.runtime.input_processor.completion(PROMPT, None, {"lora": name, **REPLY}) for name in names]
        streams = [Stream(llm, processor) for processor in processors]
        llm.runtime.engine.submit(*(processor.handle for processor in processors))
        with ThreadPoolExecutor(len(names)) as executor:
            results = list(executor.map(lambda stream: stream.result, streams))
    for result, name in zip(results, names, strict=True):
        assert_as_merged(result, name)
    name_of = {processor.handle.sequences[0].id: name for processor, name in zip(processors, names, strict=True)}
    groups = [{name_of[work.job] for work in step.work} for step in steps]
    assert all(len(group) == 1 for group in groups)
    assert set().union(*groups[:40]) == set(names), "none waits for another to end"
    assert max(len(step.work) for step in steps) == 2, "those of one adapter share their batches"


def test_a_scale_can_come_with_the_file_and_zero_is_the_base_model(tiny, kind, files, assert_as_merged):
    with LLM(tiny(kind), lora=f"half={files['red']}:0.5, {files['blue']}", **SMALL) as llm:
        assert list(llm.options["lora"]) == ["half", "blue"]
        assert_as_merged(llm.complete(PROMPT, lora="half", **REPLY), "red", 0.5)
        assert_as_merged(llm.complete(PROMPT, lora="half", lora_scale=0, **REPLY), None)


def test_wrong_choices_are_named(tiny, tmp_path):
    with LLM(tiny(), lora=write_tiny_adapter(tmp_path / "red.gguf", tiny()), **SMALL) as llm:
        with pytest.raises(RequestError, match=r"no adapter named 'rde'\. Loaded: red"):
            llm.chat("a", lora="rde")
        with pytest.raises(RequestError, match="no adapter is chosen"):
            llm.chat("a", lora_scale=2)


def test_wrong_files_are_named(tiny, model_path, tmp_path):
    good = write_tiny_adapter(tmp_path / "good.gguf", tiny())
    (tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:-4000])
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft" / "adapter_config.json").write_text("{}")
    wrong = {
        tiny(): "to be 'adapter'",
        write_tiny_adapter(tmp_path / "mamba.gguf", tiny("recurrent")): "arch mismatch",
        tmp_path / "cut.gguf": "corrupted or incomplete",
        tmp_path / "peft": "convert_lora_to_gguf",
        tmp_path / "absent.gguf": "There is no",
    }
    for path, reason in wrong.items():
        with pytest.raises(ModelError, match=reason):
            LLM(tiny(), lora=path, **SMALL)
    with pytest.raises(ModelError, match="wrong base model"):
        LLM(model_path, lora=good, **SMALL)
    for given, reason in [(f"{good},{good}", "a name of its own"), (f"a={good}:nan", "within")]:
        with pytest.raises(RequestError, match=reason):
            LLM(tiny(), lora=given, **SMALL)
