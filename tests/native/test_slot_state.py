"""A slot's KV cache is never another model's or another slot's."""

import os
import shutil
import threading

import pytest

from llamasrv import native
from llamasrv.native import raw
from tests.support.servers import eventually

PROMPT = [1, 5, 6, 9]


def saved_by(model):
    with model.context(n_threads=1) as context, context.slot() as slot:
        slot.eval(PROMPT)
        return slot.save()


def restores_without_computing(model, state):
    """Also asserts that the logits after the restored tokens are those of a cold run."""
    with model.context(n_threads=1) as context, context.slot() as slot, context.slot() as cold:
        slot.restore(state)
        is_loaded = not context._outputs
        assert slot.eval([7]) == pytest.approx(cold.eval([*PROMPT, 7]), abs=0.01)
        return is_loaded


def rename_over(source, target):
    shutil.copyfile(source, target.with_suffix(".new")).replace(target)


def rename_over_with_the_same_time(source, target):
    before = target.stat()
    rename_over(source, target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_in_place(source, target):
    with target.open("r+b") as file:
        file.write(source.read_bytes())


@pytest.fixture
def path(tiny, tmp_path):
    path = shutil.copyfile(tiny(), tmp_path / "model.gguf")
    os.utime(path, (1, 1))
    return path


@pytest.mark.parametrize("replace", [rename_over, rename_over_with_the_same_time, write_in_place])
def test_state_is_not_trusted_across_a_replaced_file(tiny, path, replace):
    with native.Model(path, mmap=True) as old:
        before = saved_by(old)
        replace(tiny(seed=1), path)
        with native.Model(path) as new:
            assert not restores_without_computing(new, before)
            assert not restores_without_computing(new, saved_by(old))
            assert not restores_without_computing(old, saved_by(new))
            assert restores_without_computing(old, before) == (replace is not write_in_place)


def test_state_is_trusted_by_another_load_of_the_file_even_after_its_deletion(path):
    with native.Model(path) as first, native.Model(path) as second:
        path.unlink()
        assert restores_without_computing(second, saved_by(first))


def test_a_file_that_is_replaced_during_its_load_identifies_nothing(tiny, path, monkeypatch):
    load = raw.llama_model_load_from_file
    with native.Model(path) as old:
        monkeypatch.setattr(
            raw, "llama_model_load_from_file", lambda *given: rename_over(tiny(seed=1), path) or load(*given)
        )
        with native.Model(path) as new:
            assert not restores_without_computing(new, saved_by(old))


@pytest.mark.parametrize("give_up", [list.clear, lambda slots: slots[0].close()])
def test_a_slot_given_up_on_another_thread_spares_the_next_owner_of_its_id(tiny, give_up):
    with native.Model(tiny()) as model, model.context(n_seq=2, n_threads=1) as context:
        parent, doomed = context.slot(), [context.slot()]
        parent.eval(PROMPT)
        thread = threading.Thread(target=give_up, args=[doomed])
        with context._lock:
            thread.start()
            eventually(lambda: 1 not in context._slots)
            forked = parent.fork()
        thread.join()
        assert (forked.seq, context.length(1)) == (1, len(PROMPT))
        assert forked.eval([7]) == pytest.approx(parent.eval([7]), abs=0.01)
