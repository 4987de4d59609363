"""Whatever route a prompt with images takes through the engine, it gets the logits of llama.cpp's own helper."""

import ctypes
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from llamasrv import LLM, native
from llamasrv.errors import ContextOverflowError, DecodeError, RequestError
from llamasrv.native import raw_mtmd as mtmd
from llamasrv.native.projector import Projector
from tests.images.drawing import noise, user

REPLY = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "ignore_eos": True}
PAIRS = {
    "tiles": ("tiles", "idefics3"),
    "non-causal": ("window", "gemma3"),
    "mrope": ("mrope", "qwen2vl_merger"),
    "hybrid-mrope": ("qwen35", "qwen2vl_merger"),
}
A, B, C = noise(1), noise(2, (160, 96)), noise(3, (64, 128))


@pytest.fixture(params=PAIRS)
def pair(request, tiny, projector):
    model, mmproj = PAIRS[request.param]
    return tiny(model), projector(mmproj)


@contextmanager
def open_llm(pair, **options):
    """`llm.encoded` counts the tiles that were encoded."""
    with LLM(pair[0], mmproj=pair[1], **{"n_ctx": 4096, "n_batch": 32, "n_threads": 1, **options}) as llm:
        mmproj, llm.encoded = llm.runtime.input_processor._vision._projector, []
        mmproj.encode = lambda tile: llm.encoded.append(tile.cells) or Projector.encode(mmproj, tile)
        yield llm


def assert_as_helper(pair, items, result):
    """For one user message, in the tiny models' template."""
    images = [item for item in items if not isinstance(item, str)]
    text = "user: {}\nassistant:".format("".join(item if isinstance(item, str) else "<__media__>" for item in items))
    library, void = ctypes.CDLL(str(mtmd.library.load())), ctypes.c_void_p
    with native.Model(pair[0]) as model, model.context(n_ctx=4096, n_threads=1) as context:
        mmproj = Projector(model, Path(pair[1]), n_threads=1, flash_attn=None)
        pixels = [(ctypes.c_ubyte * len(raw)).from_buffer_copy(raw) for raw in (image.tobytes() for image in images)]
        bitmaps = (void * len(images))(
            *(mtmd.mtmd_bitmap_init(*i.size, p) for i, p in zip(images, pixels, strict=True))
        )
        chunks, position = void(mtmd.mtmd_input_chunks_init()), ctypes.c_int32()
        given = mtmd.mtmd_input_text(text.encode(), len(text), True, True)
        assert library.mtmd_tokenize(mmproj, chunks, ctypes.byref(given), bitmaps, ctypes.c_size_t(len(images))) == 0
        assert library.mtmd_helper_eval_chunks(mmproj, context, chunks, 0, 0, 512, True, ctypes.byref(position)) == 0
        assert result.usage.prompt_tokens == library.mtmd_helper_get_n_tokens(chunks)
        expected, batch = [], native.Batch(context)
        for index, token in enumerate(result.tokens):
            logits = np.ctypeslib.as_array(native.raw.llama_get_logits_ith(context, -1), (model.vocab.size,))
            expected.append(logits[token] - np.log(np.exp(logits).sum()))
            batch.clear()
            batch.add([token], seq=0, position=position.value + index)
            context.decode(batch)
    assert len(expected) >= REPLY["max_tokens"]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=0.01)


def test_two_images_among_text(pair):
    items = ["compare", A, "with", B, C, "now"]
    with open_llm(pair) as llm:
        result = llm.chat([user(*items)], repeat_penalty=1.1, **REPLY)
        assert len(llm.prompt_tokens([user(*items)])) == result.usage.prompt_tokens
    assert_as_helper(pair, items, result)


def test_a_repeated_image_is_not_encoded_again(pair):
    with open_llm(pair) as llm:
        first = llm.chat([user(B, "what is it that you see")], **REPLY)
        encoded = list(llm.encoded)
        same_start = llm.chat([user(B, "what is it that you saw")], **REPLY)
        other_start = llm.chat([user("look", B, "again", B)], **REPLY)
        assert llm.encoded == encoded != []
        llm.chat([user(B, "what")], cache_salt="other", **REPLY)
        assert llm.encoded == 2 * encoded
    assert same_start.usage.cached_tokens >= first.usage.prompt_tokens - 60
    assert_as_helper(pair, [B, "what is it that you saw"], same_start)
    assert_as_helper(pair, ["look", B, "again", B], other_start)


def test_a_prefix_ends_where_the_images_differ(pair):
    with open_llm(pair) as llm:
        llm.chat([user(B, "and then this one", A)], **REPLY)
        result = llm.chat([user(B, "and then this one", noise(9))], **REPLY)
    assert_as_helper(pair, [B, "and then this one", noise(9)], result)


@pytest.mark.slow
@pytest.mark.parametrize("prompts_that_fit", [1, 3])
def test_images_and_text_at_once_in_a_kv_cache_that_is_too_small(pair, prompts_that_fit):
    chats = [["plain text"], [B, "one"], [B, "two"], ["three", C], [A, B], ["more text " * 9]]
    with open_llm(pair) as llm:
        longest = max(len(llm.prompt_tokens([user(*items)])) for items in chats)
    with open_llm(pair, n_ctx=prompts_that_fit * longest + 60) as llm:
        for _ in range(2):
            results = llm.batch([[user(*items)] for items in chats], **REPLY | {"max_tokens": 50})
    for items, result in zip(chats, results, strict=True):
        assert_as_helper(pair, items, result)


@pytest.mark.parametrize("seed", [None, 1])
def test_other_requests_run_while_a_tile_is_encoded(tiny, projector, seed):
    pair, started, resume = (tiny("tiles"), projector()), threading.Event(), threading.Event()
    with open_llm(pair) as llm:
        mmproj = llm.runtime.input_processor._vision._projector
        encode = mmproj.encode
        mmproj.encode = lambda tile: (started.set(), resume.wait(60), encode(tile))[-1]
        seeing = llm.stream([user(B, "what")], seed=seed, **REPLY)
        assert started.wait(60)
        assert len(llm.chat("text", seed=seed, **REPLY).tokens) == REPLY["max_tokens"]
        assert not llm.encoded
        resume.set()
        assert_as_helper(pair, [B, "what"], seeing.result)


def test_a_failure_to_encode_ends_only_its_request(tiny, projector):
    with open_llm((tiny("tiles"), projector())) as llm:
        llm.runtime.input_processor._vision._projector.encode = lambda _: 1 / 0
        text = llm.stream("text", **REPLY | {"max_tokens": 200})
        with pytest.raises(DecodeError, match="division"):
            llm.chat([user(B)], **REPLY)
        assert len(text.result.tokens) == 200


def test_a_seed_repeats_whatever_is_cached(pair):
    with open_llm(pair) as llm:
        first, second = (llm.chat([user("x" * 70, B, "y")], seed=1, logprobs=0, max_tokens=30) for _ in range(2))
    assert first.logprobs == second.logprobs


@pytest.mark.parametrize("size", [(1, 1), (1, 60), (179, 3)])
def test_odd_sizes(pair, size):
    with open_llm(pair, n_batch=512) as llm:
        assert len(llm.chat([user(noise(0, size))], **REPLY).tokens) == REPLY["max_tokens"]


def test_images_that_overflow_are_refused_before_the_rest_are_decoded(vision_llm):
    with pytest.raises(ContextOverflowError, match="maximum context length is 2048"):
        vision_llm.chat([user(*[A] * 100, b"not an image")])


def test_a_tile_that_must_be_whole_needs_a_batch_that_large(tiny, projector):
    with open_llm((tiny("window"), projector("gemma3")), n_batch=8) as llm:  # noqa: SIM117
        with pytest.raises(RequestError, match=r"takes 16 tokens.*Raise n_batch"):
            llm.chat([user(A)])


def test_a_tile_that_must_be_whole_is_scaled_down_to_the_batch(tiny, projector):
    with open_llm((tiny("mrope"), projector("qwen2vl_merger")), n_batch=64) as llm:
        # No tiny projector is both bidirectional and of variable size.
        llm.runtime.input_processor._vision._projector.is_causal = False
        for size in [(64, 128), (640, 640), (1024, 256)]:
            assert len(llm.chat([user(noise(0, size))], **REPLY).tokens) == REPLY["max_tokens"]
        assert llm.encoded == [32, 64, 64]
