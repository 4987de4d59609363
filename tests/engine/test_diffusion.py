"""Diffusion models, on one that is trained to count and on random ones of each architecture."""

import re
import subprocess

import pytest
from openai import BadRequestError, OpenAI

from llamasrv import LLM, Regex, profiling
from llamasrv.errors import RequestError
from tests.support.baseline import NEEDS_BASELINE, baseline  # noqa: F401
from tests.support.counting_model import BARE_TEMPLATE, LENGTH, LETTERS, write_counting_model
from tests.support.servers import hosting
from tests.support.tiny_models import KINDS, random_weights, shapes, write_model

# After the first token, a space and two letters, this fills the length that the model was trained on.
COUNT = {"temperature": 0, "max_tokens": LENGTH - 4}
ARCHITECTURES = ["dream", "llada", "llada-moe", "rnd1"]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return write_counting_model(tmp_path_factory.mktemp("counter") / "counter.gguf")


def open_llm(path, **options):
    return LLM(path, n_threads=1, **{f"diffusion_{name}": value for name, value in options.items()})


@pytest.mark.parametrize(
    ("options", "max_passes"),
    [({}, 20), ({"block_size": 4}, 16), ({"block_size": 8, "steps": 2}, 4), ({"threshold": 0.8}, 3), ({"steps": 1}, 1)],
)
def test_it_counts_to_the_end_in_as_few_passes_as_the_schedule_allows(counter, options, max_passes):
    with open_llm(counter, **options) as llm:
        for start in range(4):
            result = llm.complete(LETTERS[start : start + 2], **COUNT)
            assert (result.text, result.finish_reason) == (LETTERS[start + 2 :], "stop")
            assert result.timings.passes <= max_passes
            assert result.timings.passes >= len(result.text) or options.keys() & {"steps", "threshold"}


def test_each_block_is_streamed_when_it_is_settled(counter):
    steps = []
    with open_llm(counter, block_size=4, steps=2) as llm, llm.runtime.engine.observed(steps.append):
        assert "".join(llm.stream_complete("ab", **COUNT)) == LETTERS[2:]
    assert [step.work[0].produced for step in steps][:6] == [0, 4, 0, 4, 0, 4]


def test_stops_limits_and_several_sequences(counter):
    with open_llm(counter, block_size=4) as llm:
        assert llm.complete("ab", **COUNT, stop="hi").text == "cdefg"
        assert llm.complete("ab", max_tokens=0).text == ""
        together = llm.complete(["ab", "bc", "cd", "de", "ab", "bc"], **COUNT)
        assert [choice.text for choice in together.choices] == [LETTERS[2 + start % 4 :] for start in range(6)]
        with llm.stream_complete("ab", ignore_eos=True) as abandoned:
            next(iter(abandoned))
        assert llm.complete("ab", **COUNT).text == LETTERS[2:]
        assert llm.runtime.engine.stats().running == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_reply_longer_than_the_masks_repeats_with_its_seed(tiny, architecture):
    with open_llm(tiny(architecture), block_size=64, steps=2) as llm:
        first, again, other = (llm.chat("Hi", max_tokens=300, ignore_eos=True, seed=seed) for seed in (1, 1, 2))
    assert (len(first.tokens), first.finish_reason, first.timings.passes) == (300, "length", 10)
    assert first.tokens == again.tokens != other.tokens


@pytest.mark.parametrize(
    "option",
    [
        {"logprobs": 0},
        {"repeat_penalty": 1.1},
        {"mirostat": 2},
        {"prediction": "a"},
        {"output": Regex("a+")},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_of_a_call_that_cannot_apply_are_refused_by_name(tiny, option):
    with open_llm(tiny("dream")) as llm, pytest.raises(RequestError, match=f"{next(iter(option))} cannot apply"):
        llm.chat("Hi", **option)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dream", {"draft": "ngram"}),
        ("dream", {"type_k": "q8_0"}),
        ("dream", {"n_batch": 64, "n_ctx": 128}),
        ("dream", {"diffusion_steps": 33}),
        ("attention", {"diffusion_steps": 4}),
    ],
)
def test_options_of_a_load_that_cannot_apply_are_refused_by_name(tiny, kind, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        LLM(tiny(kind), **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_server_streams_it_beside_another_model(counter, tiny):
    with hosting(model=[f"counter={counter}", f"other={tiny()}"], n_threads=1) as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        chunks = client.completions.create(model="counter", prompt="bc", stream=True, **COUNT)
        assert "".join(chunk.choices[0].text for chunk in chunks) == LETTERS[3:]
        with pytest.raises(BadRequestError, match="presence_penalty cannot apply"):
            client.completions.create(model="counter", prompt="bc", presence_penalty=1)


def test_a_sweep_writes_passes_and_tokens_per_pass(tiny, tmp_path):
    grid = {"block_sizes": [4, 8], "steps": [2, 8], "max_tokens": 16, "rounds": 1, "prompt": "Hi"}
    rows = profiling.sweep(tiny("dream"), out=tmp_path, n_threads=1, **grid)["rows"]
    assert [(row["forward_passes"], row["tokens_per_forward"]) for row in rows] == [
        (8, 2),
        (None, None),
        (4, 4),
        (16, 1),
    ]


def diffusion_cli(programs, path, prompt, length, block_size):
    """Return its greedy text. With one candidate all tokens are equally confident, so it unmasks them in order."""
    flags = ["-ub", length, "--diffusion-block-length", block_size, "--diffusion-steps", length, "--top-k", 1, "-t", 1]
    command = [programs / "llama-diffusion-cli", "-m", path, "-p", prompt, *map(str, flags)]
    for _ in range(20):  # It may exit before its logging thread has printed the text.
        log = subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")
        if found := re.search(r"total time.*\n.*I \n(.*)\n", log):
            return found[1]
    pytest.fail(log)


@NEEDS_BASELINE[0]
@NEEDS_BASELINE[1]
def test_the_count_is_llama_diffusion_clis(baseline, counter):  # noqa: F811
    with open_llm(counter, block_size=8) as llm:
        text = llm.complete("bc", **COUNT).text
    assert text == LETTERS[3:]
    assert text == diffusion_cli(baseline, counter, "bc", LENGTH, 8)


@NEEDS_BASELINE[0]
@NEEDS_BASELINE[1]
@pytest.mark.parametrize("shifts", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_random_weights_give_llama_diffusion_clis_text(baseline, tmp_path, architecture, shifts):  # noqa: F811
    _, own, layer = KINDS[architecture]
    weights = random_weights(shapes(architecture, layer), seed=0)
    weights["output"][:-26] = 0  # Only letters, which both print alike.
    path = write_model(
        tmp_path / "model.gguf", architecture, own, weights, BARE_TEMPLATE | {"diffusion.shift_logits": shifts}
    )
    with open_llm(path, block_size=1) as llm:
        text = llm.complete("hello", temperature=0, max_tokens=48 - 7).text
    assert len(set(text)) > 1
    assert text == diffusion_cli(baseline, path, "hello", 48, 1)
