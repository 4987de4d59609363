"""For each weight type, measure how far llamasrv's kernels and llama.cpp's move a model from its unquantized logits.

The model's matrices all get the one type, where their width allows. The reference is the same weights as float32, on
llama.cpp's kernels with a float32 KV cache. The text is Python's own language reference.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from llamasrv import native
from llamasrv.models import resolve
from llamasrv.native import quantizer, raw
from llamasrv.profiling.accuracy.divergence import SEQUENCE_TOKENS, Floats, divergence, logprobs

TYPES = ["BF16", "F16", "Q8_0", "Q6_K", "Q5_K_S", "Q5_0", "Q4_K_S", "Q4_0", "IQ4_XS", "IQ4_NL", "MXFP4_MOE"]


def run(path: Path, count: int, *, own_kernels: bool, **options: Any) -> list[Floats]:
    """Load the model, and return the log-probabilities after each of the text's first `count` tokens."""
    with native.Model(path, repack=not own_kernels) as model:
        return list(logprobs(model.context(n_ctx=SEQUENCE_TOKENS, own_kernels=own_kernels, **options), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A name or a GGUF, with BF16 or F16 weights.")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--types", nargs="+", default=TYPES, choices=quantizer.QUANTIZATIONS, metavar="TYPE")
    arguments = parser.parse_args()
    source, count = resolve(arguments.model), arguments.tokens
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        quantizer.rewrite(source, path, "convert to F32", ftype=raw.LLAMA_FTYPE_ALL_F32)
        reference = run(path, count, own_kernels=False, flash_attn=False, type_k="f32", type_v="f32")
        print("| Weights | KV cache | llama.cpp | llamasrv | Ratio |\n|---|---|---|---|---|")
        for name in arguments.types:
            quantizer.rewrite(source, path, f"quantize to {name}", ftype=quantizer.QUANTIZATIONS[name], pure=True)
            for cache in ("f16", "q8_0") if name == "F16" else ("f16",):
                theirs, ours = (
                    divergence(reference, run(path, count, own_kernels=own, type_k=cache, type_v=cache)).mean_kl
                    for own in (False, True)
                )
                print(f"| {name} | {cache} | {theirs:.3g} | {ours:.3g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
