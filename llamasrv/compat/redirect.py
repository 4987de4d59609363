"""Makes `import llama_cpp` give llamasrv's classes, for libraries whose imports cannot be changed."""

from __future__ import annotations

import gc
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from llamasrv.api.input.callbacks import LogitsProcessor, StoppingCriterion
from llamasrv.compat.caches import LlamaDiskCache, LlamaPromptLookupDecoding, LlamaRAMCache
from llamasrv.compat.callbacks import LogitsProcessorList, StoppingCriteriaList
from llamasrv.compat.grammar import LlamaGrammar
from llamasrv.compat.llama import Llama, LlamaTokenizer
from llamasrv.compat.state import LlamaState
from llamasrv.errors import LlamasrvError
from llamasrv.native import raw
from llamasrv.native.runtime import logs

PACKAGE = "llama_cpp"
_SUBMODULES = ("llama", "llama_cache", "llama_cpp", "llama_grammar", "llama_speculative", "llama_tokenizer")
_CLASSES = (Llama, LlamaGrammar, LlamaState, LlamaTokenizer, LogitsProcessorList, StoppingCriteriaList)
_CALL_EARLIER = "Call llamasrv.compat.install() at the start of the program."

_replaced: list[ModuleType] = []  # Keeps llama-cpp-python's modules alive, as C may hold their callbacks.


class _MissingNames:
    """An import finder that explains the names which the replacement lacks."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith(f"{PACKAGE}."):
            # Without `name=`, since `from llama_cpp import x` would replace that error with a plain one.
            raise ModuleNotFoundError(
                f"{name} is not supported after llamasrv.compat.install(). See docs/getting-started/migrating.md."
            )


def install() -> None:
    """Run llama-cpp-python's users in this process, such as LangChain and LlamaIndex, on llamasrv.

    It may come before or after their import, but must come before they load a model. Calling it again is harmless.
    """
    if _MissingNames in sys.meta_path:
        return
    package = _replacement()
    if original := sys.modules.get(PACKAGE):
        _retire(original, package)
    sys.modules.update(dict.fromkeys([PACKAGE, *(f"{PACKAGE}.{name}" for name in _SUBMODULES)], package))
    sys.meta_path.insert(0, _MissingNames)


def _replacement() -> ModuleType:
    """Build the module that stands for the package and its submodules. llama.cpp is found without importing either."""
    package = module_from_spec(ModuleSpec(PACKAGE, None, is_package=True))
    vars(package).update(
        {name: value for name, value in vars(raw).items() if name.startswith(("LLAMA_", "GGML_TYPE_"))},
        **{kind.__name__: kind for kind in (*_CLASSES, LlamaDiskCache, LlamaPromptLookupDecoding, LlamaRAMCache)},
        **dict.fromkeys(_SUBMODULES, package),
        LlamaCache=LlamaRAMCache,
        LogitsProcessor=LogitsProcessor,
        StoppingCriteria=StoppingCriterion,
        __version__=raw.library.package_version,
    )
    return package


def _retire(original: ModuleType, package: ModuleType) -> None:
    """Take llama-cpp-python, already imported, out of use."""
    old_llama = original.Llama
    gc.collect()
    if any(issubclass(type(each), old_llama) for each in gc.get_objects()):
        raise LlamasrvError(f"llama-cpp-python has already loaded a model, which cannot be switched. {_CALL_EARLIER}")

    def create(kind: type, *arguments: Any, **settings: Any) -> Llama:
        if kind is not old_llama:
            raise LlamasrvError(f"{kind.__name__} is derived from llama-cpp-python's Llama. {_CALL_EARLIER}")
        return Llama(*arguments, **settings)

    # Rebinding globals misses locals, attributes and base classes, so the old class itself has to make the new one.
    old_llama.__new__ = create
    # Importing llama-cpp-python took over llama.cpp's log, from which our errors get their reasons.
    logs.install(raw.llama_log_set, raw.ggml_log_callback)

    old_modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == PACKAGE}
    _replaced.extend(old_modules.values())
    new_by_id: dict[int, object] = {id(getattr(original, kind.__name__)): kind for kind in _CLASSES}
    new_by_id |= {id(old_modules[f"{PACKAGE}.{name}"]): package for name in _SUBMODULES} | {id(original): package}
    _rebind_globals(new_by_id)


def _rebind_globals(new_by_id: dict[int, object]) -> None:
    """Replace objects, known by their ids, wherever a module has imported them."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would load a lazy module.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update(
                {name: new_by_id[id(old)] for name, old in list(namespace.items()) if id(old) in new_by_id}
            )
