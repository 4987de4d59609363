import subprocess
import sys

import pytest

from llamasrv import native
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels import amx
from llamasrv.native.kernels.graph import extra_buffer_types


def test_repacked_weights_give_the_right_answer_whatever_the_build_of_amx(model_path):
    with native.Model(model_path, repack=True) as model, model.context(own_kernels=False, n_ctx=64).slot() as slot:
        logits = slot.eval(model.vocab.encode("The capital of Italy is Rome. The capital of France is"))
        assert model.vocab.piece(int(logits.argmax())) == b" Paris"


def test_amx_is_listed_exactly_if_its_matmul_runs():
    if "AMX_INT8" not in machine.build_features():
        pytest.skip("this build has no AMX kernels")
    trial = subprocess.run([sys.executable, "-c", "from llamasrv.native.kernels import amx; amx.run_matmul()"])
    assert trial.returncode <= 0
    assert amx.disable_if_broken() == (trial.returncode < 0)
    names = [raw.ggml_backend_buft_name(kind) for kind in extra_buffer_types()[1]]
    assert (b"AMX" in names) == (trial.returncode == 0)
    assert b"CPU_REPACK" in names
