"""What the executor assumes of ggml beyond its installed headers, against the pinned source."""

import re
import subprocess

import pytest
from source import llama_cpp_source

from llamasrv.native import raw
from llamasrv.native.kernels import build

# For each of our structures: ggml's, and ggml's name for each field that we use.
LAYOUTS = {
    "graph": ("ggml_cgraph", {name: name for name in ("size", "n_nodes", "nodes", "uid")}),
    "backend": (
        "ggml_backend",
        {name: f"iface.{name}" for name in ("free", "graph_compute", "graph_optimize")}
        | {"device": "device", "context": "context"},
    ),
    "device": ("ggml_backend_device", {"init_backend": "iface.init_backend", "reg": "reg"}),
    "cpu_context": (
        "ggml_backend_cpu_context",
        {name: name for name in ("n_threads", "abort_callback", "abort_callback_data")},
    ),
    "compute_params": ("ggml_compute_params", {name: name for name in ("ith", "nth", "wsize", "wdata", "use_ref")}),
}
# The executor slices the first, and runs the others whole.
OPERATIONS_THAT_WAIT = {
    "flash_attn_ext", "acc", "add_rel_pos", "conv_2d", "conv_3d", "conv_transpose_1d", "conv_transpose_2d",
    "count_equal", "cross_entropy_loss", "gated_delta_net", "gla", "out_prod", "rwkv_wkv6", "set",
}  # fmt: skip


@pytest.fixture(scope="module")
def ggml():
    return llama_cpp_source() / "ggml" / "src"


def test_our_structures_have_ggmls_offsets(ggml):
    context = re.search(r"struct ggml_backend_cpu_context \{.*?\};", (ggml / "ggml-cpu/ggml-cpu.cpp").read_text(), re.S)
    headers = "ggml-backend-impl.h", "ggml-cpu/ggml-cpu-impl.h", "ggml_private.h"
    lines = [*(f'#include "{header}"' for header in headers), context[0]]
    for ours, (theirs, fields) in LAYOUTS.items():
        checks = [f"offsetof(struct {ours}, {a}) == offsetof(struct {theirs}, {b})" for a, b in fields.items()]
        # We make these three ourselves, so all of each must be there.
        checks += [f"sizeof(struct {ours}) == sizeof(struct {theirs})"] * (ours not in ("device", "cpu_context"))
        lines += [f'_Static_assert({check}, "{check}");' for check in checks]
    includes = ["-I", ggml, "-I", build.SOURCES, "-I", raw.library.include_folder()]
    command = ["cc", "-fsyntax-only", "-w", *includes, "-x", "c", "-"]
    assert subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr == ""


def test_no_operation_that_we_divide_into_tasks_uses_ggmls_thread_pool(ggml):
    files = [ggml / "ggml-cpu" / f"{name}.cpp" for name in ("ops", "binary-ops", "unary-ops")]
    functions = re.findall(
        r"^\w[^\n;(]*?(\w+)\([^;{]*\{(.*?)^\}", "".join(file.read_text() for file in files), re.S | re.M
    )
    waiting = {"threadpool"}
    while callers := {name for name, body in functions if waiting.intersection(re.findall(r"\w+", body))} - waiting:
        waiting |= callers
    switch = (ggml / "ggml-cpu/ggml-cpu.c").read_text()
    operations = dict(re.findall(r"case GGML_OP_(\w+):\s*\{\s*ggml_compute_forward_(\w+)\(params, tensor\)", switch))
    assert {name for name in operations.values() if f"ggml_compute_forward_{name}" in waiting} == OPERATIONS_THAT_WAIT
    divided = dict(re.findall(r"X\(([A-Z\d_]+), (\w+)\)", (build.SOURCES / "ggml_ops.h").read_text()))
    assert divided.items() <= operations.items()
    assert not OPERATIONS_THAT_WAIT.intersection(divided.values())
