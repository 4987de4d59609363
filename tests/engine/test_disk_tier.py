"""Prefixes on disk: they survive a restart, a fault costs only recomputing, and nothing leaks."""

import os
import random
import re
import shutil
import stat
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import _disk_store
from llamasrv._disk_store import DiskStore, entries, folders
from llamasrv.cli import main
from llamasrv.engine.kv import disk_tier
from llamasrv.engine.step import Stepper
from llamasrv.native import raw
from llamasrv.native.state_blocks import UNSUPPORTED_ARCHITECTURES
from tests.engine.drafting import draft_from
from tests.support.servers import eventually
from tests.support.tiny_models import write_tiny_adapter, write_tiny_model
from tests.support.tiny_runs import GREEDY, assert_as_uncached, open_llm, words

KINDS = ["attention", "moe", "window", "recurrent", "lfm2", "qwen35", "mrope"]
PROMPT = words(1, 700)
SEEDED = {"seed": 1, "max_tokens": 12, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty disk tier, for models that seem slow enough to gain from it."""
    monkeypatch.setattr(_disk_store, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(Stepper, "_prefill_seconds", lambda _, n_tokens: n_tokens)
    return _disk_store.root()


def run(path, prompt=PROMPT, call=GREEDY, **options):
    """Start, answer one prompt, and stop."""
    with open_llm(path, **{"cache_disk": 100, **options}) as llm:
        return llm.complete(prompt, **call)


def files():
    return [Path(entry.path) for folder in folders() for entry in sorted(entries(folder), reverse=True)]


def total_bytes():
    return sum(file.stat().st_size for file in files())


@pytest.mark.parametrize("n_parallel", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_goes_on_after_a_restart(tiny, kind, n_parallel):
    first = run(tiny(kind), n_parallel=n_parallel)
    second = PROMPT + first.tokens + words(2, 30)
    result = run(tiny(kind), second, n_parallel=n_parallel)
    assert result.usage.cached_tokens == (640 if kind in ("attention", "moe", "mrope") else 692)
    assert_as_uncached(tiny(kind), second, result)


@pytest.mark.parametrize("kind", KINDS)
def test_the_disk_adds_to_a_shorter_prefix_in_memory_and_saving_harms_no_draft(tiny, kind):
    prompt = PROMPT + words(2, 500)
    expected = run(tiny(kind), prompt)
    with open_llm(tiny(kind), cache_disk=100, max_rollback=7) as llm:
        llm.complete(prompt[:300], **GREEDY)
        result = llm.complete(prompt, **GREEDY)
        other = prompt[:900] + words(3, 600)
        plain = llm.complete(other, **GREEDY, cache_salt="plain")
        drafted = draft_from(llm, plain.tokens).complete(other, **GREEDY)
    assert result.usage.cached_tokens >= 1152 > expected.usage.cached_tokens
    assert_as_uncached(tiny(kind), prompt, result)
    assert_as_uncached(tiny(kind), other, drafted)
    assert_as_uncached(tiny(kind), other, run(tiny(kind), other))


@pytest.mark.parametrize("kind", ["attention", "qwen35"])
def test_a_prefix_survives_eviction_and_is_saved_without_a_close(tiny, kind):
    with open_llm(tiny(kind), cache_disk=100, n_ctx=1024, cache_ram=0 if kind == "attention" else 1) as llm:
        llm.complete(PROMPT, **GREEDY)
        eventually(lambda: len(files()) >= (5 if kind == "attention" else 7))
        for seed in range(2, 5):
            llm.complete(words(seed, 990), **GREEDY)
        result = llm.complete(PROMPT, **GREEDY)
    assert result.usage.cached_tokens >= 640
    assert_as_uncached(tiny(kind), PROMPT, result)


def test_each_token_is_written_once_and_a_shared_prompt_is_stored_once(tiny, monkeypatch):
    written, write = [], DiskStore.write
    monkeypatch.setattr(DiskStore, "write", lambda *given: written.append(given[1]) or write(*given))
    prompt = PROMPT
    for turn in range(6):
        prompt = prompt + run(tiny(), prompt).tokens + words(turn, 60)
    assert len(written) == len(files()) == (len(prompt) - 61) // 128
    run(tiny(), PROMPT[:640] + words(9, 200))
    assert len(written) == len(set(written)) == (len(prompt) - 61) // 128 + 1


def test_a_windows_cells_are_not_in_every_block(tiny):
    run(tiny("window"))
    blocks = sorted(file.stat().st_size for file in files())[-5:]
    shutil.rmtree(_disk_store.root())
    run(tiny())
    # Two of its four layers attend to everything.
    assert blocks == pytest.approx([files()[0].stat().st_size / 2] * 5, rel=0.03)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


FAULTS = {
    "flipped": flip_a_bit,
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "empty": lambda file: file.write_bytes(b""),
    "missing": Path.unlink,
    "another entry": lambda file: shutil.copy(next(other for other in files() if other != file), file),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["attention", "window", "qwen35"])
def test_any_damaged_entry_costs_only_recomputing_and_is_then_replaced(tiny, kind, fault):
    run(tiny(kind))
    whole = run(tiny(kind)).usage.cached_tokens
    for file in random.Random(0).sample(files(), 3):
        FAULTS[fault](file)
        result = run(tiny(kind))
        assert_as_uncached(tiny(kind), PROMPT, result)
        assert run(tiny(kind)).usage.cached_tokens == whole


@pytest.mark.parametrize("change", ["model", "type_k", "rope", "build", "salt", "adapter", "adapter's file", "scale"])
def test_nothing_is_restored_under_anything_else_that_decides_the_cells(tiny, tmp_path, monkeypatch, change):
    path = write_tiny_model(tmp_path / "model.gguf")
    options, call = {"lora": {"a": write_tiny_adapter(tmp_path / "a.gguf", path)}}, GREEDY | {"lora": "a"}
    run(path, call=call, **options)
    assert run(path, call=call, **options).usage.cached_tokens == 640
    if change == "model":
        write_tiny_model(path, seed=1)
    elif change == "adapter's file":
        write_tiny_adapter(tmp_path / "a.gguf", path, seed=1)
    elif change == "build":
        monkeypatch.setattr(raw.library, "commit", "another")
        monkeypatch.setattr("llamasrv.native.context.program", lambda _: Path())
        monkeypatch.setattr("llamasrv.native.Context.invariant_kernels", lambda _: None)
    options |= {"type_k": {"type_k": "q8_0"}, "rope": {"rope_freq_base": 500}}.get(change, {})
    call |= {"salt": {"cache_salt": "x"}, "adapter": {"lora": None}, "scale": {"lora_scale": 0.5}}.get(change, {})
    assert run(path, call=call, **options).usage.cached_tokens == 0


@pytest.mark.parametrize("fault", ["full", "no reserve", "not a folder"])
def test_a_disk_that_takes_nothing_is_named_once_and_harms_no_reply(tiny, root, monkeypatch, caplog, fault):
    def full(*_):
        raise OSError(28, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(Path, "replace", full)
    elif fault == "no reserve":
        usage = namedtuple("Usage", "total free")(2**40, 2**30)
        monkeypatch.setattr(_disk_store.shutil, "disk_usage", lambda _: usage)
    else:
        root.parent.write_text("")
    assert_as_uncached(tiny(), PROMPT, run(tiny()))
    assert (files(), caplog.text.count("less survives a restart")) == ([], 1)


def test_the_limit_drops_the_least_recently_used_from_its_end(tiny):
    prompts = [words(seed, 700) for seed in range(3)]
    for index in (0, 1, 0, 2):
        run(tiny(), prompts[index])
    # A block takes 130 KiB, so 1 MiB holds seven.
    with open_llm(tiny(), cache_disk=1):
        pass
    assert total_bytes() <= 2**20
    cached = [run(tiny(), prompt).usage.cached_tokens for prompt in prompts[::-1]]
    assert cached == [640, 0, 256]


def test_old_entries_go_at_the_next_start(tiny):
    run(tiny())
    for file in files():
        os.utime(file, (time.time() - 15 * 24 * 3600,) * 2)
    run(tiny("moe"), words(0, 5))
    assert files() == []


def test_two_engines_share_the_folder(tiny):
    prompts = [PROMPT + words(seed, 300) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda prompt: run(tiny(), prompt, cache_disk=1), prompts * 2))
    for prompt, result in zip(prompts * 2, results, strict=True):
        assert_as_uncached(tiny(), prompt, result)
    assert total_bytes() <= 2 * 2**20


def test_the_files_are_private_and_hold_neither_tokens_nor_cells(tiny, root):
    with open_llm(tiny(), cache_disk=100) as llm, llm.model.context() as context:
        llm.complete(PROMPT, **GREEDY)
        (slot := context.slot()).eval(PROMPT[:64])
        cells = context._read_state(slot.seq)[2000:2032].tobytes()
    data = b"".join(file.read_bytes() for file in files())
    assert cells not in data
    assert np.array(PROMPT[:4], np.int32).tobytes() not in data
    # Encrypted bytes are uniform, and half-precision numbers are far from it.
    assert np.bincount(np.frombuffer(data, np.uint8)).max() < 1.15 * len(data) / 256
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (root.parent, *folders(), *files())} == {0}


@pytest.mark.parametrize("why", ["short", "fast", "off", "cache_prompt"])
def test_it_is_left_out_where_it_would_not_pay_or_is_not_wanted(tiny, monkeypatch, why):
    if why == "fast":
        run(tiny())
        monkeypatch.setattr(Stepper, "_prefill_seconds", lambda *_: 1e-9)
        assert run(tiny()).usage.cached_tokens == 0
        shutil.rmtree(_disk_store.root())
    prompt, call = PROMPT[:400] if why == "short" else PROMPT, GREEDY | {"cache_prompt": why != "cache_prompt"}
    results = [run(tiny(), prompt, call, cache_disk=0 if why == "off" else 100) for _ in range(2)]
    assert (results[1].usage.cached_tokens, bool(files())) == (0, why == "cache_prompt")


@pytest.mark.usefixtures("our_kernels")
def test_a_seeded_request_takes_only_exact_blocks_and_repeats_bit_for_bit(tiny):
    options = {"device": "none", "n_batch": 100}
    with open_llm(tiny(), cache_disk=100, **options) as llm:
        llm.complete([words(5, 333), PROMPT], **GREEDY)
    results = [run(tiny(), call=SEEDED, **options) for _ in range(2)]
    assert [result.usage.cached_tokens for result in results] == [0, 640]
    assert results[0].logprobs == results[1].logprobs == run(tiny(), call=SEEDED, cache_disk=0, device="none").logprobs


def test_saving_beside_requests_keeps_to_its_share_of_the_time(tiny, monkeypatch):
    with open_llm(tiny(), cache_disk=100) as llm:
        disk, clock, saves = llm.runtime.engine._stepper.scheduler.disk, [1000.0], []
        llm.runtime.engine.wait_for_step()
        with monkeypatch.context() as patch:
            patch.setattr(disk_tier, "perf_counter", lambda: clock[0])
            patch.setattr(disk, "save_while_idle", lambda: False)
            patch.setattr(disk, "_save_next", lambda: not saves.append(clock.__setitem__(0, clock[0] + 0.01)))
            while clock[0] < 1100:
                clock[0] += 0.05
                disk.save_while_busy(clock[0])
    assert 0.01 < len(saves) * 0.01 / 100 < 0.02


def test_the_command_shows_and_clears_them(tiny, root, capsys):
    run(tiny())
    assert main(["cache"]) == 0
    assert re.search(rf"(?s)a model of your own +5 .*In all 6\d\d\.\d kB in {root}", capsys.readouterr().out)
    assert (main(["cache", "--clear"]), files()) == (0, [])


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3000)), max_size=30))
def test_the_store_keeps_its_limit_and_gives_back_what_was_written(tmp_path_factory, writes):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("store")
        patch.setattr(_disk_store, "cache_dir", lambda: folder)
        store, latest = DiskStore(_disk_store.root() / "any", 5000), {}
        for name, size in writes:
            latest[name] = random.Random(size).randbytes(size)
            assert store.write(bytes([name]), latest[name])
            assert store.read(bytes([name])) == latest[name]
            assert total_bytes() <= 5000
        assert all(store.read(bytes([name])) in (None, data) for name, data in latest.items())


def test_the_architectures_that_cannot_copy_a_range_are_those_of_the_source(upstream):
    refusing = [
        file.stem for file in (upstream / "src").glob("*.cpp") if "GGML_ASSERT(p0 <= 0 && p1 < 0" in file.read_text()
    ]
    assert sorted(refusing) == ["llama-kv-cache-dsv4", "llama-memory-hybrid-idx"]
    names = (upstream / "src/llama-arch.cpp").read_text()
    assert all(f'"{name}"' in names for name in UNSUPPORTED_ARCHITECTURES)
    source = (upstream / "src/llama-model.cpp").read_text()
    assert len(re.findall(r"new llama_(?:kv_cache_dsv4|memory_hybrid_idx)\(", source)) == 3
