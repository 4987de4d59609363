"""The low-level API: small owners of llama.cpp's objects that check their arguments before C can abort.

`native.raw` has the unchecked C declarations. It follows the pinned llama.cpp, and may change in any release.
"""

from llamasrv.native import raw
from llamasrv.native.batch import Batch
from llamasrv.native.context import Context
from llamasrv.native.model import Model
from llamasrv.native.quantizer import quantize
from llamasrv.native.sampling.sampler import Sampler
from llamasrv.native.slot import Slot
from llamasrv.native.vocab import Vocab

__all__ = ["Batch", "Context", "Model", "Sampler", "Slot", "Vocab", "quantize", "raw"]
