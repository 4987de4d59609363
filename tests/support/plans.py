"""Plans for machines that are only described. Their GPUs hold nothing."""

from dataclasses import replace
from unittest.mock import patch

from llamasrv._options import checked
from llamasrv.loading.files import find
from llamasrv.loading.memory import GIB, Machine
from llamasrv.loading.options import LoadOptions
from llamasrv.loading.plan import plan
from llamasrv.native.devices import attention, dry_run, machine, trials
from llamasrv.native.header import read_header


def card(gib, backend="CUDA", number=0, **more):
    return machine.Gpu(backend, "card", int(gib * GIB), 80 * GIB, device=f"{backend}{number}", **more)


def planned(path, *gpus, ram=64, share=1, projector=0, speedup=2, **given):
    """`ram` and `projector` are in GiB, and `speedup` is that of an integrated GPU over the CPU."""
    options = checked(LoadOptions, given)
    with (
        patch.object(machine, "gpus", lambda: list(gpus)),
        patch.object(trials, "speedup_over_cpu", lambda *_: speedup),
        patch.object(attention, "_supports_row_lists", lambda _: gpus[0].backend != "Vulkan"),
    ):
        described = replace(Machine.detect(options), ram=ram * GIB)
    return plan(replace(find(path, options), projector_bytes=int(projector * GIB)), options, described, share)


def used(chosen, place, what=""):
    """The bytes in a place, of the parts whose names have `what` in them."""
    return sum(use.n_bytes for use in chosen.uses if use.place == place and what in use.what)


def context_size(path, n_seq=4, n_batch=512, override_kv=None, **shape):
    return dry_run.context_size(read_header(path, override_kv), dry_run.Shape(n_batch, n_seq, **shape))
