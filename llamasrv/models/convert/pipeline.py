"""Runs a conversion: checks the settings, fetches the weights and writes the GGUF."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from pydantic import BaseModel
from rich.console import Console
from rich.progress import Progress

from llamasrv._cache import announce, build_once
from llamasrv.errors import ModelError
from llamasrv.models.convert.bert import Bert
from llamasrv.models.convert.checkpoint import Metadata, Tensor, UnsupportedError, Weights, read_settings
from llamasrv.models.convert.llama import Llama
from llamasrv.models.names import CONVERTER_VERSION
from llamasrv.models.sources import Source

_ARCHITECTURES: dict[str, Callable[[Source], Llama | Bert]] = {
    "LlamaForCausalLM": Llama,
    "LLaMAForCausalLM": Llama,
    "BertModel": Bert,
    "BertForMaskedLM": Bert,
    "BertForSequenceClassification": Bert,
}
# The types written here. libllama's quantizer makes the others, from a 16-bit file.
_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
# The quantizer makes these only with an importance matrix, which takes a corpus.
_NEED_IMATRIX = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "Q2_K_S"}


class _ModelIdentity(BaseModel):
    architectures: list[str] | None = None
    model_type: str | None = None
    quantization_config: dict[str, object] | None = None


def convert(source: Source, file_type: str, target: Path) -> Path:
    """Convert the checkpoint in `source` to the GGUF `target`. Settings are checked before weights are downloaded."""
    if file_type not in _FILE_TYPES:
        _check_quantization(file_type)
    try:
        model = _architecture(source)
        weights = Weights(source)
        tensors = list(model.tensors(weights))
    except (UnsupportedError, UnicodeError) as error:
        raise ModelError(
            f"Cannot convert {source.name}: {error}. Use a GGUF of this model instead: look on the Hub for a "
            "repository whose name ends in -GGUF and give it as org/repo-GGUF:Q4_K_M, or make one with llama.cpp's "
            "convert_hf_to_gguf.py."
        ) from error
    metadata = {
        "general.name": target.stem.removesuffix(f"-{file_type}").encode(errors="replace").decode(),
        "llamasrv.converter_version": CONVERTER_VERSION,
    } | model.metadata

    def build(scratch: Path) -> None:
        announce(f"Converting {source.name} to {file_type}, once")
        if file_type in _FILE_TYPES:
            _write(scratch, model.name, metadata, tensors, file_type)
            return
        from llamasrv import native

        unquantized = scratch.with_suffix(".unquantized")
        try:
            _write(unquantized, model.name, metadata, tensors, "BF16" if weights.has_bfloat16 else "F16")
            with Console(stderr=True).status(f"Quantizing to {file_type}"):
                native.quantize(unquantized, scratch, file_type)
        finally:
            unquantized.unlink(missing_ok=True)

    return build_once(target, build)


def _check_quantization(file_type: str) -> None:
    from llamasrv.native.quantizer import QUANTIZATIONS

    if file_type not in QUANTIZATIONS or file_type in _NEED_IMATRIX:
        offered = [name for name in _FILE_TYPES | QUANTIZATIONS if name not in _NEED_IMATRIX]
        raise ModelError(f"Safetensors cannot be converted to {file_type}. Choose from: {', '.join(offered)}.")


def _architecture(source: Source) -> Llama | Bert:
    identity = read_settings(source, "config.json", _ModelIdentity)
    name = identity.architectures[0] if identity.architectures else identity.model_type or "not stated"
    if name not in _ARCHITECTURES:
        raise UnsupportedError(f"its architecture is {name}, and only Llama and BERT are converted")
    if identity.quantization_config:
        method = identity.quantization_config.get("quant_method", "an unknown method")
        raise UnsupportedError(f"its weights are already quantized, with {method}")
    return _ARCHITECTURES[name](source)


def _tensor_type(tensor: Tensor, file_type: str) -> TensorType:
    """Choose a tensor's type: F32 for vectors, and F16 if its rows are not a whole number of blocks."""
    if tensor.keep_f32 or len(tensor.shape) == 1:
        return TensorType.F32
    wanted = TensorType[file_type]
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if tensor.shape[-1] % block_size else wanted


def _write(path: Path, architecture: str, metadata: Metadata, tensors: list[Tensor], file_type: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(_FILE_TYPES[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        # llama.cpp wants counts and ids unsigned, and gguf would make them signed.
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    types = [_tensor_type(tensor, file_type) for tensor in tensors]
    for tensor, stored_as in zip(tensors, types, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored_as))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, stored_as)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer takes whole tensors only, and one embedding table can be gigabytes, so the data is appended here.
    progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    progress.disable = not progress.console.is_terminal
    with path.open("ab") as file, progress:
        task = progress.add_task("Converting", total=sum(math.prod(tensor.shape) for tensor in tensors))
        for tensor, stored_as in zip(tensors, types, strict=True):
            writer.write_padding(file, file.tell())
            for block in tensor.blocks():
                file.write(gguf.quantize(block, stored_as).tobytes())
                progress.advance(task, block.size)
        writer.write_padding(file, file.tell())
