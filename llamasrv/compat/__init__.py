"""llama-cpp-python's API, implemented over llamasrv's own: `from llamasrv.compat import Llama`."""

from llamasrv.compat.caches import LlamaDiskCache, LlamaPromptLookupDecoding, LlamaRAMCache
from llamasrv.compat.callbacks import LogitsProcessorList, StoppingCriteriaList
from llamasrv.compat.grammar import LlamaGrammar
from llamasrv.compat.llama import Llama
from llamasrv.compat.redirect import install

__all__ = [
    "Llama",
    "LlamaDiskCache",
    "LlamaGrammar",
    "LlamaPromptLookupDecoding",
    "LlamaRAMCache",
    "LogitsProcessorList",
    "StoppingCriteriaList",
    "install",
]
