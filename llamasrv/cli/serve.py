"""`llamasrv serve`: gathers the options from flags, variables and the config file, and starts the server."""

from __future__ import annotations

import argparse
import fnmatch
import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from llamasrv import LLM
from llamasrv._disk_store import DEFAULT_MIB
from llamasrv._options import StrictDict
from llamasrv.api import tracing
from llamasrv.api.input.defaults import RequestDefaults
from llamasrv.cli.flags import add_flags, add_words, given_options
from llamasrv.cli.spellings import llama_cpp_python, llama_server
from llamasrv.compat.server import config_file_options
from llamasrv.errors import RequestError
from llamasrv.server import config
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.run import serve
from llamasrv.server.settings import ServerFlags, ServerOptions

_SYNTAXES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_EXAMPLES = """\
examples:
  llamasrv serve                                    the default model, on port 8000
  llamasrv serve HuggingFaceTB/SmolLM3-3B:Q4_K_M    a model from the Hub
  llamasrv serve model.gguf -c 16384 -ngl 99        a file, with llama-server's flags
  llamasrv serve chat=a.gguf embed=b.gguf           several, each loaded on first use
  llamasrv serve --models-dir ~/.ollama             all that Ollama has
  llamasrv serve --host 0.0.0.0 --api-key SECRET    for other machines"""
# The sections of the help, with patterns of their options' names. The last takes whatever is left.
_GROUPS = {
    "model": "model models_dir alias n_ctx max_model_len chat_template tool_format mmproj image_hosts pooling "
    "*lora config",
    "network and access": "host port api_key isolate_keys cors_origins allowed_hosts root_path ssl_*",
    "speed and memory": "n_threads n_parallel n_batch draft max_rollback flash_attn type_? cache_* "
    "own_kernels mmap mlock repack",
    "GPUs": "n_gpu_layers device tensor_split split_mode main_gpu override_tensor n_cpu_moe moe_* bf16_copies rpc",
    "several models": "max_loaded idle_timeout load_wait",
    "requests": "max_queue strict_fields *_interval *_timeout",
    "logs": "log_* trace",
    "advanced model settings": "*",
}


class _PathFlags(StrictDict, total=False):
    config: Annotated[
        Path | None, Field(default=None, description="A TOML file of these options, and of settings for each model.")
    ]
    trace: Annotated[
        Path | None,
        Field(default=None, description="Record timings, and no text, in this folder for `llamasrv profile trace`."),
    ]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = f"{parser.description}\n\n{_EXAMPLES}"
    parser.epilog = (
        "Each flag is also a variable: --n-ctx is LLAMASRV_N_CTX.\nA flag beats its variable, and both beat --config.\n"
    )
    add_words(parser, "[MODEL ...]", "As --model.")
    kinds = {name: kind for kind in (_PathFlags, ServerFlags) for name in kind.__annotations__}
    for title, patterns in _GROUPS.items():
        group = parser.add_argument_group(title)
        for pattern in patterns.split():
            for name in fnmatch.filter(list(kinds), pattern):
                kind = kinds.pop(name)
                add_flags(group, kind, without=kind.__annotations__.keys() - {name})
    description = "For requests that leave them out. A model's own, in --config, come first."
    add_flags(parser.add_argument_group("request defaults", description), RequestDefaults)
    llama_cpp_python.configure(parser)
    llama_server.configure(parser)


def run(arguments: argparse.Namespace) -> None:
    options = server_options(arguments)
    if folder := given_options(arguments, _PathFlags).get("trace"):
        folder.mkdir(parents=True, exist_ok=True)
        os.environ.pop(tracing.VARIABLE, None)  # With it set, each model would start a second recording.
    serve(options, partial(_traced, folder) if folder else nullcontext)


def server_options(arguments: argparse.Namespace) -> ServerOptions:
    """Return the options that the flags, the variables and the config file set together."""
    if arguments.words:
        arguments.model, arguments.words = [*arguments.words, *getattr(arguments, "model", [])], []
    is_legacy, is_llama_server = llama_cpp_python.translate(arguments), llama_server.translate(arguments)
    path = given_options(arguments, _PathFlags).get("config")
    from_file = _read(path, "JSON" if is_legacy else "TOML") if path else {}
    given = {**given_options(arguments, ServerFlags), **given_options(arguments, RequestDefaults)}
    if is_legacy and not (given.get("api_key") or from_file.get("api_key")):
        from_file["api_key"] = llama_cpp_python.api_key()
    # A llama-server command line must not silently lose its key.
    if is_llama_server and not from_file.get("api_key"):
        from_file["api_key"] = os.environ.get("LLAMA_API_KEY") or None
    options = config.merge_options({"cache_disk": DEFAULT_MIB, **from_file}, given)
    for name in ("LLAMASRV_API_KEY", "API_KEY")[: 1 + is_legacy]:
        if os.environ.get(name) == "" and not options["api_key"]:
            raise RequestError(f"{name} is empty, which would let anyone in. Give a key, or unset it.", "api_key")
    return options


def _read(path: Path, default_syntax: str) -> dict[str, Any]:
    """Read a config file. TOML is llamasrv's format, and JSON or YAML is llama-cpp-python's."""
    syntax = _SYNTAXES.get(path.suffix.lower(), default_syntax)
    try:
        document = config.read_document(path.expanduser(), syntax)
        if syntax == "TOML":
            return config.file_options(document, path.expanduser().absolute().parent)
        # Its paths start at the working directory, as they do in llama-cpp-python.
        return config.file_options(config_file_options(document), Path.cwd())
    except RequestError as error:
        raise RequestError(f"{path}: {error}", "config") from None


def _traced(folder: Path, registry: ModelRegistry) -> AbstractContextManager[object]:
    """Record a trace of each generating model in `folder`, or in a subfolder each if there are several."""

    def recorded(name: str, llm: LLM) -> AbstractContextManager[object]:
        return tracing.record(llm.runtime, folder / tracing.subfolder_name(name) if registry.has_several else folder)

    if registry.models and all(model.embeds for model in registry.models):
        raise RequestError(f"--trace records generation, and {', '.join(registry.names)} generates no text.", "trace")
    return registry.observed(recorded)
