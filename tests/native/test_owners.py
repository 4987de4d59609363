"""What would end the process in C is an exception here."""

import copy
import json
import logging
import pickle
import struct

import numpy as np
import psutil
import pytest

from llamasrv import native
from llamasrv.errors import CacheFullError, ClosedError, ContextOverflowError, ModelError, RequestError
from llamasrv.native.devices import machine


@pytest.fixture
def small(tiny):
    with native.Model(tiny()) as model:
        yield model


@pytest.fixture
def context(small):
    return small.context(n_ctx=256, n_batch=32, n_seq=2, n_outputs=4, n_threads=1)


# Q8_0's rounding moves a logprob by 0.06 on average and now and then by ten times that. Each kernel rounds its own way.
@pytest.mark.parametrize(("own_kernels", "tolerance"), [(False, 0.35), (True, 0.6)])
def test_logprobs_agree_with_transformers(model, own_kernels, tolerance):
    """The right values are from transformers in float32."""
    tokens = model.vocab.encode("def add(a, b):\n    return")
    assert tokens == [1604, 803, 24, 81, 28, 278, 727, 472, 1003]
    with model.context(n_ctx=256, own_kernels=own_kernels) as context:
        batch = native.Batch(context)
        rows = batch.add(tokens, seq=0, position=0, outputs=len(tokens))
        context.decode(batch)
        logits = np.array([context.logits(row) for row in rows])
    logprobs = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[range(9), [*tokens[1:], 253]]
    expected = [-7.9275, -2.0835, -2.1294, -0.4396, -0.0359, -0.2373, -0.1259, -0.8863, -0.1784]
    assert logprobs.tolist() == pytest.approx(expected, abs=tolerance)
    assert np.abs(logprobs - expected).mean() < 0.1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda c, b: b.add([10**6], seq=0, position=0),
        lambda c, b: b.add([-1], seq=0, position=0),
        lambda c, b: b.add([1.5], seq=0, position=0),
        lambda c, b: b.add([1], seq=2, position=0),
        lambda c, b: b.add([1], seq=-1, position=0),
        lambda c, b: b.add([1], seq=0, position=-1),
        lambda c, b: b.add([1] * 33, seq=0, position=0),
        lambda c, b: b.add([1] * 8, seq=0, position=0, outputs=5),
        lambda c, b: b.add([1], seq=0, position=0, outputs=2),
        lambda c, b: c.decode(b),
        lambda c, b: (b.add([1], seq=0, position=0), c.decode(b), c.decode(b)),
        lambda c, b: (b.add([1], seq=0, position=0), c.model.context().decode(b)),
        lambda c, b: c.logits(),
        lambda c, b: (b.add([1, 2], seq=0, position=0), c.decode(b), c.logits(0)),
        lambda c, b: (b.add([1, 2], seq=0, position=0), c.decode(b), c.logits(2)),
        lambda c, b: c.embedding(0),
        lambda c, b: c.truncate(2, 0),
        lambda c, b: c.truncate(0, -1),
        lambda c, b: c.copy(0, 300),
        lambda c, b: c.length(-1),
        lambda c, b: c.slot().eval([]),
        lambda c, b: c.slot().eval("text"),
        lambda c, b: [c.slot() for _ in range(3)],
        lambda c, b: c.model.vocab.piece(-1),
        lambda c, b: c.model.vocab.text(c.model.vocab.size),
        lambda c, b: c.model.vocab.decode([2**40]),
        lambda c, b: c.model.vocab.encode("\ud800"),
        lambda c, b: c.model.context(n_seq=257),
        lambda c, b: c.model.context(n_seq=8, n_batch=4),
        lambda c, b: c.model.context(type_k="q3"),
        lambda c, b: c.model.context(n_thread=1),
        lambda c, b: native.Sampler(c.model.vocab).sample(np.zeros(3)),
        lambda c, b: native.Sampler(c.model.vocab).accept([10**6]),
        lambda c, b: native.Sampler(c.model.vocab, logit_bias={10**6: 1}),
        lambda c, b: native.Sampler(c.model.vocab, temperature=float("nan")),
    ],
)
def test_a_mistake_is_an_error_and_spoils_nothing(context, mistake):
    with pytest.raises(RequestError):
        mistake(context, native.Batch(context))
    context.clear()
    batch = native.Batch(context)
    batch.add([5], seq=0, position=0)
    context.decode(batch)
    assert np.isfinite(context.logits()).all()


def test_a_full_cache_changes_nothing(context):
    first, second = context.slot(), context.slot()
    with pytest.raises(ContextOverflowError):
        first.eval([5] * 257)
    first.eval([5] * 200)
    with pytest.raises(CacheFullError):
        second.eval([6] * 100)
    assert (len(second), context.length(second.seq)) == (0, 0)


def test_a_fork_takes_no_room_and_a_dropped_slot_gives_its_back(context):
    slot = context.slot()
    slot.eval([5] * 200)
    twin = slot.fork()
    assert (twin.eval([6]) == slot.eval([6])).all()
    del slot, twin
    assert len(context.slot().eval([7] * 256)) == context.model.vocab.size


def test_eval_gives_a_copy_unless_asked(context):
    slot = context.slot()
    kept, view = slot.eval([5]), context.logits(copy=False)
    assert (kept == view).all()
    slot.eval([6])
    assert (kept != context.logits()).any()


def test_saved_state_is_loaded_if_it_fits_and_recomputed_if_not(context, tiny, monkeypatch):
    slot = context.slot()
    slot.eval(range(3, 60))
    saved, expected = slot.save(), slot.eval([9])
    passes, decode = [], native.Context.decode
    monkeypatch.setattr(native.Context, "decode", lambda self, batch: passes.append(len(batch)) or decode(self, batch))

    def restored(into, data):
        passes.clear()
        with into.slot() as other:
            other.restore(data)
            assert other.tokens == list(range(3, 60))
            return sum(passes), other.eval([9])

    assert restored(context, saved) == (0, pytest.approx(expected, abs=1e-3))
    for damaged in (saved[:-10], saved[:-1] + bytes([saved[-1] ^ 1])):
        assert restored(context, damaged) == (57, pytest.approx(expected, abs=0.01))
    assert restored(context.model.context(type_k="f32"), saved)[0] == 57
    assert restored(native.Model(tiny(seed=1)).context(), saved)[0] == 57


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a state"),
        (b"llamasrv-state\n{", "damaged"),
        (b"llamasrv-state\n" + json.dumps({"version": 2, "tokens": []}).encode() + b"\n", "upgrade"),
        (b"llamasrv-state\n" + json.dumps({"version": 1, "tokens": [10**6]}).encode() + b"\n", "vocabulary"),
    ],
)
def test_a_state_that_cannot_be_restored_loses_nothing(context, data, complaint):
    slot = context.slot()
    slot.eval([5])
    with pytest.raises(RequestError, match=complaint):
        slot.restore(data)
    assert slot.tokens == [5]


def test_closing_a_model_closes_all_that_came_from_it(small, context):
    slot, sampler = context.slot(), native.Sampler(small.vocab)
    view = slot.eval([5], copy=False)
    small.close()
    small.close()
    for use in (lambda: slot.eval([5]), lambda: sampler.sample(view), lambda: small.vocab.encode("a"), small.context):
        with pytest.raises(ClosedError):
            use()
    assert np.isfinite(view).all(), "a view keeps its memory"


def test_memory_comes_back(model_path):
    def resident():
        return psutil.Process().memory_info().rss / 2**20

    with native.Model(model_path) as model:
        model.context(n_ctx=8192).slot().eval([5])
        in_use = resident()
    assert in_use - resident() > 0.9 * model.n_bytes / 2**20


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_nothing_native_can_be_copied(small, context, duplicate):
    for owner in (small, small.vocab, context, context.slot(), native.Batch(context), native.Sampler(small.vocab)):
        with pytest.raises(TypeError):
            duplicate(owner)


def test_a_failed_load_is_one_error_and_no_noise(tiny, tmp_path, capfd, caplog):
    whole = tiny().read_bytes()
    for data in (b"", b"<html>", whole[:100], whole[:-1000], whole[:4] + struct.pack("<I", 99) + whole[8:]):
        (tmp_path / "bad.gguf").write_bytes(data)
        with pytest.raises(ModelError, match=r"bad\.gguf"):
            native.Model(tmp_path / "bad.gguf")
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_native_logs_go_to_logging(tiny, caplog, capfd):
    with caplog.at_level(logging.DEBUG, "llamasrv.native"):
        native.Model(tiny()).close()
    assert any("general.architecture" in line for line in caplog.messages)
    assert capfd.readouterr().err == ""


def test_every_token_round_trips(model):
    vocab = model.vocab
    assert max(len(vocab.piece(token)) for token in range(vocab.size)) > 64
    for text in (" " * 300 + "x", " a , b .\n\n", "Größe — 日本語 🦩", "<|im_end|>"):
        assert vocab.decode(vocab.encode(text)) == text
    assert vocab.encode("<|im_end|>", parse_special=True) == [vocab.eos]


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}, 1.5),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, groups, files, quota):
    for name, content in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    assert (machine.cpu_quota(), machine.usable_cores()) == (quota, 1 if quota else 6)
