"""Finds and loads libllama, checks that it is the pinned one, and binds the generated declarations to it."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any, TypeVar, cast

from llamasrv.errors import LibraryError
from llamasrv.native.runtime import logs

F = TypeVar("F", bound=Callable[..., Any])

PACKAGE = "llama-cpp-python"
FILE_NAME = {"darwin": "lib{}.dylib", "win32": "{}.dll"}.get(sys.platform, "lib{}.so")
# These return within microseconds. Giving up the GIL for them would let a busy thread keep it for milliseconds.
KEEP_GIL_PREFIXES = (
    "llama_batch_ext_",
    "llama_vocab_",
    "llama_token_to_piece",
    "llama_sampler_accept",
    "llama_sampler_chain_",
    "llama_sampler_free",
    "llama_memory_seq_",
    "llama_get_logits",
    "llama_state_seq_get_size",
)


class _LazyLibrary:
    """A shared library that loads at the first call of any function, so that importing llamasrv never needs it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._signatures: dict[str, tuple[Any, ...]] = {}
        self._path: Path | None = None
        self._lock = threading.Lock()
        self.loaded_in = 0
        """The id of the process that loaded it, which after a fork is the parent."""

    def function(self, *signature: Any) -> Callable[[F], F]:
        """Return a decorator that declares a C function, by its result type and then its argument types."""

        def declare(stub: F) -> F:
            name = stub.__name__
            self._signatures[name] = signature

            def load_and_call(*arguments: Any) -> Any:
                self.load()
                return self._namespace[name](*arguments)

            return cast(F, load_and_call)

        return declare

    def load(self) -> Path:
        """Replace every declaration with the C function itself, and return the library's path."""
        with self._lock:
            if self._path is None:
                path, functions = self._start()
                self._namespace.update(functions)
                self._path, self.loaded_in = path, os.getpid()
            return self._path

    def _start(self) -> tuple[Path, dict[str, Any]]:
        raise NotImplementedError

    def _bind(self, files: list[Path], fix: str) -> dict[str, Any]:
        try:
            handles = [ctypes.CDLL(str(file)) for file in files]
        except OSError as error:
            raise LibraryError(f"Cannot load {files[0]}: {error}. {fix}") from None
        functions = {}
        for name, signature in self._signatures.items():
            handle = next((handle for handle in handles if hasattr(handle, name)), None)
            if handle is None:
                raise LibraryError(f"{files[0]} is not the pinned llama.cpp: it lacks {name}. {fix}")
            prototype = ctypes.PYFUNCTYPE if name.startswith(KEEP_GIL_PREFIXES) else ctypes.CFUNCTYPE
            functions[name] = prototype(*signature)((name, handle))
        return functions


class Library(_LazyLibrary):
    """libllama, and through it ggml."""

    def __init__(self, namespace: dict[str, Any], *, package_version: str, version: str, commit: str) -> None:
        super().__init__(namespace)
        self.package_version = package_version
        self.version = version
        self.commit = commit

    def include_folder(self) -> Path:
        """The headers of the pinned llama.cpp."""
        return self._installed("include")

    def _locate(self) -> Path:
        if own_build := os.environ.get("LLAMASRV_LIB_PATH"):
            path = Path(own_build).expanduser().absolute()
            return path / FILE_NAME.format("llama") if path.is_dir() else path
        return self._installed("llama_cpp/lib") / FILE_NAME.format("llama")

    def _installed(self, relative: str) -> Path:
        try:
            package = distribution(PACKAGE)
        except PackageNotFoundError:
            raise LibraryError(f"{PACKAGE}, which holds llama.cpp, is not installed. {self._reinstall()}") from None
        if package.version.partition("+")[0] != self.package_version:
            raise LibraryError(f"{PACKAGE} {package.version} is not the pinned version. {self._reinstall()}")
        return Path(str(package.locate_file(relative)))

    def _reinstall(self) -> str:
        return "Run: llamasrv install-backend"

    def _fix(self) -> str:
        if os.environ.get("LLAMASRV_LIB_PATH"):
            return f"Point LLAMASRV_LIB_PATH at a shared build of llama.cpp {self.commit}, or unset it."
        return self._reinstall()

    def _start(self) -> tuple[Path, dict[str, Any]]:
        path = self._locate()
        if sys.platform == "win32":  # Python does not search PATH for a library's dependencies.
            for toolkit in filter(None, map(os.environ.get, ("CUDA_PATH", "HIP_PATH"))):
                for folder in filter(Path.is_dir, (Path(toolkit, "bin"), Path(toolkit, "bin", "x64"))):
                    os.add_dll_directory(str(folder))
        # Elsewhere libllama's handle also finds ggml's symbols, and opening a copy would start a second registry.
        ggml = [path.with_name(f"{name}.dll") for name in ("ggml", "ggml-base") if sys.platform == "win32"]
        functions = self._bind([path, *ggml], self._fix())
        self._check_version(path, functions)
        logs.install(functions["llama_log_set"], self._namespace["ggml_log_callback"])
        functions["ggml_backend_load_all_from_path"](os.fsencode(path.parent))
        functions["llama_backend_init"]()
        return path, functions

    def _check_version(self, path: Path, functions: dict[str, Any]) -> None:
        version = functions["llama_version"]().decode().partition("-")[0]
        commit = functions["ggml_commit"]().decode().removesuffix("-dirty")
        # A build made outside a git checkout does not know its commit. Git abbreviates to seven digits or more.
        if version != self.version or commit[:7] not in (self.commit[:7], "unknown"):
            found, pinned = f"{version} ({commit})", f"{self.version} ({self.commit})"
            raise LibraryError(f"{path} is llama.cpp {found}, but llamasrv needs {pinned}. {self._fix()}")


class Mtmd(_LazyLibrary):
    """libmtmd, which lies beside libllama. Only images need it, so a build may lack it."""

    def __init__(self, namespace: dict[str, Any], llama: Library) -> None:
        super().__init__(namespace)
        self._llama = llama

    def _start(self) -> tuple[Path, dict[str, Any]]:
        path = self._llama.load().with_name(FILE_NAME.format("mtmd"))
        functions = self._bind([path], f"Images need llama.cpp's mtmd library. {self._llama._fix()}")
        logs.install(functions["mtmd_log_set"], self._namespace["ggml_log_callback"])
        return path, functions
