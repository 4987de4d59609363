"""ggml nodes over NumPy arrays, and ways to compute them with each build of the kernels."""

import ctypes
import mmap
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
from hypothesis import strategies as st

from llamasrv.native import raw
from llamasrv.native.kernels import build, codebooks
from llamasrv.native.kernels.executor import OP_NAMES, Executor, NodeKind
from llamasrv.native.kernels.graph import Graph

Type = gguf.GGMLQuantizationType
DTYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32}
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
MAX_THREADS = 7
MIN_AMX_TOKENS = 33
seeds, thread_counts = st.integers(0, 2**32), st.integers(1, MAX_THREADS)


def with_guard_page(array):
    """Return a copy that ends at an inaccessible page, so that an access past its end crashes the test."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def tensor(array, type_=None, *, swapped=False):
    """Return a `ggml_tensor` over a copy of the array.

    With `type_`, the array has the raw bytes of that type. If `swapped`, its two middle axes are swapped in memory.
    """
    array = with_guard_page(array.swapaxes(1, 2)).swapaxes(1, 2) if swapped else with_guard_page(array)
    result = raw.ggml_tensor(type=DTYPES[array.dtype.name] if type_ is None else type_, data=array.ctypes.data)
    missing_dims = 4 - array.ndim
    result.ne[:] = [*array.shape[::-1], *[1] * missing_dims]
    result.nb[:] = [*array.strides[::-1], *[array.nbytes] * missing_dims]
    if type_ is not None:
        size, block_bytes = gguf.GGML_QUANT_SIZES[type_]
        result.ne[0], result.nb[0] = result.ne[0] // block_bytes * size, block_bytes
    result.array = array
    return result


def node(op, shape, sources):
    """Return a node whose result is filled with NaN. A source may be None."""
    result = tensor(np.full(shape, np.nan, np.float32))
    result.op, result.sources = op, [source for source in sources if source is not None]
    for index, source in enumerate(sources):
        result.src[index] = None if source is None else ctypes.pointer(source)
    return result


def executor_for_all(library):
    """Return an executor with every kind of node enabled."""
    return Executor(library, [NodeKind(op, type_) for op in OP_NAMES for type_ in range(raw.GGML_TYPE_COUNT)])


class InProcess:
    """Computes nodes on a backend that one executor has adopted. A declined node gives None."""

    def __init__(self, name):
        self.build = name
        self.executor = executor_for_all(build.KernelLibrary(name))

    def __call__(self, node, threads=1):
        self.executor.library.load_types([node.sources[0].type])
        if not self.executor.takes(ctypes.pointer(node)):
            return None
        with Graph(threads, self.executor) as graph:
            graph.run(graph.prepare(ctypes.pointer(node)))
        return node.array


class InSubprocess:
    """Computes nodes in a program built from `run_node.c`, which can run under a sanitizer or an emulator."""

    def __init__(self, folder, name, compiler, emulator=()):
        includes = ["-I", build.SOURCES, "-I", raw.library.include_folder()]
        self.compiler = [*compiler, "-O1", *WARNINGS, *build.program(name).flags, *includes]
        self.build, self.folder, self.emulator = name, folder, emulator
        subprocess.run(
            [*self.compiler, "-c", Path(__file__).with_name("run_node.c"), "-o", folder / "main.o"], check=True
        )

    def program(self, type_name):
        """Return the program that has the matmul of this type."""
        if not (program := self.folder / type_name).exists():
            files = [build.SOURCES / "gemm_panel.c", self.folder / "main.o"]
            subprocess.run([*self.compiler, f"-DTYPE=GGML_TYPE_{type_name}", *files, "-lm", "-o", program], check=True)
        return program

    def __call__(self, node, threads=1):
        type_ = node.sources[0].type if node.sources[0].type in build.weight_types() else raw.GGML_TYPE_F32
        codebook = codebooks.encoded(type_name := build.weight_types()[type_])
        parts = [struct.pack("qqq", threads, type_, len(codebook)), codebook]
        for one in (node, *node.sources):
            parts += [bytes(one), struct.pack("q", one.array.nbytes), ctypes.string_at(one.data, one.array.nbytes)]
        done = subprocess.run([*self.emulator, self.program(type_name)], input=b"".join(parts), capture_output=True)
        assert done.returncode in (0, 3), done.stderr.decode()
        return None if done.returncode else np.frombuffer(done.stdout, np.float32).reshape(node.array.shape)
