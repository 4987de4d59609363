"""llama-cpp-python's names, over llamasrv's own API: `from llamasrv.compat import Llama`."""

from llamasrv.compat.grammar import LlamaGrammar
from llamasrv.compat.llama import Llama

__all__ = ["Llama", "LlamaGrammar"]
