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

from llamasrv._cache import announce, build_once
from llamasrv._progress import progress
from llamasrv.errors import ModelError
from llamasrv.install.source import PIN
from llamasrv.models.convert import upstream
from llamasrv.models.convert.bert import Bert
from llamasrv.models.convert.checkpoint import (
    CheckpointWeights,
    HandOverError,
    Metadata,
    Tensor,
    UnsupportedError,
    read_settings,
)
from llamasrv.models.convert.llama import Llama
from llamasrv.models.paths import CONVERTER_VERSION, PROJECTOR
from llamasrv.models.sources import Source
from llamasrv.native.quantizer import QUANTIZATIONS, quantize

Writer = Callable[[Path, str], None]
"""Writes the GGUF to a path, in one of `_FILE_TYPES` or in `_OWN_16_BITS`."""

_OWN_16_BITS = "AUTO"
# These convert without PyTorch. All others go to llama.cpp's converter.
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


class _Part(BaseModel):
    architectures: list[str] | None = None


class _ModelIdentity(_Part):
    model_type: str | None = None
    quantization_config: dict[str, object] | None = None
    text_config: _Part | None = None
    vision_config: _Part | None = None

    @property
    def architecture(self) -> str:
        return self.architectures[0] if self.architectures else self.model_type or "not stated"

    def names_with(self, part: _Part | None) -> set[str]:
        """Return its architecture and that of a part. llama.cpp's converter goes by either, depending on the model."""
        return {self.architecture, *((part and part.architectures) or ())}


def convert(source: Source, file_type: str, target: Path) -> Path:
    """Convert the checkpoint in `source` to the GGUF `target`. Settings are checked before weights are downloaded."""
    if file_type not in _FILE_TYPES:
        _check_quantization(file_type)
    try:
        identity = read_settings(source, "config.json", _ModelIdentity)
        write = _writer(source, identity, target)
    except (UnsupportedError, UnicodeError) as error:
        raise ModelError(
            f"Cannot convert {source.name}: {error}. Use a GGUF of this model instead: look on the Hub for a "
            "repository whose name ends in -GGUF, and give it as org/repo-GGUF:Q4_K_M."
        ) from error

    def build(scratch: Path) -> None:
        announce(f"Converting {source.name} to {file_type}, once")
        if file_type in _FILE_TYPES:
            write(scratch, file_type)
            return
        unquantized = scratch.with_suffix(".unquantized")
        try:
            write(unquantized, _OWN_16_BITS)
            with Console(stderr=True).status(f"Quantizing to {file_type}"):
                quantize(unquantized, scratch, file_type)
        finally:
            unquantized.unlink(missing_ok=True)

    return build_once(target, build)


def is_bert(source: Source) -> bool:
    """Return whether `source` is a BERT. Published GGUFs of those lack what a reranker needs to mark its document."""
    try:
        return _ARCHITECTURES.get(read_settings(source, "config.json", _ModelIdentity).architecture) is Bert
    except (UnsupportedError, ModelError):  # A gated repository lists its files, but gives none.
        return False


def _has_own_converter(source: Source, identity: _ModelIdentity) -> bool:
    """Return whether the checkpoint is one that converts without PyTorch."""
    has_only_sentencepiece = "tokenizer.model" in source.files and "tokenizer.json" not in source.files
    return identity.architecture in _ARCHITECTURES and not (
        has_only_sentencepiece or upstream.torch_weight_files(source)
    )


def _writer(source: Source, identity: _ModelIdentity, target: Path) -> Writer:
    if _has_own_converter(source, identity):
        try:
            return _own_writer(source, identity, target)
        except HandOverError as error:
            # llama.cpp's converter drops parts of a BERT in silence, such as its pooling layer.
            if _ARCHITECTURES[identity.architecture] is Bert:
                raise
            announce(f"{source.name} needs llama.cpp's converter: {error}")
    return _upstream_writer(source, identity, target)


def _own_writer(source: Source, identity: _ModelIdentity, target: Path) -> Writer:
    if identity.quantization_config:
        method = identity.quantization_config.get("quant_method", "an unknown method")
        kind = HandOverError if method in upstream.QUANTIZATION_METHODS else UnsupportedError
        raise kind(f"its weights are already quantized, with {method}")
    model = _ARCHITECTURES[identity.architecture](source)
    weights = CheckpointWeights(source)
    tensors = list(model.tensors(weights))
    metadata = {
        "general.name": target.stem.rpartition("-")[0].encode(errors="replace").decode(),
        "llamasrv.converter_version": CONVERTER_VERSION,
    } | model.metadata

    def write(path: Path, file_type: str) -> None:
        if file_type == _OWN_16_BITS:
            file_type = "BF16" if weights.has_bfloat16 else "F16"
        _write(path, model.name, metadata, tensors, file_type)

    return write


def _upstream_writer(source: Source, identity: _ModelIdentity, target: Path) -> Writer:
    models, projectors = upstream.known_architectures()
    if models.isdisjoint(identity.names_with(identity.text_config)):
        raise ModelError(
            f"llama.cpp cannot run {source.name}: its architecture, {identity.architecture}, is not among those of "
            f"the pinned version ({PIN['llama_commit']}). Choose another model."
        )
    checkpoint = upstream.Checkpoint(source)
    has_projector = bool(identity.vision_config and projectors & identity.names_with(identity.vision_config))

    def write(path: Path, file_type: str) -> None:
        # The projector is written first, so that a model in the cache always has one.
        if has_projector:
            build_once(target.with_name(PROJECTOR), lambda to: checkpoint.write(to, "F16", is_projector=True))
        checkpoint.write(path, file_type)

    return write


def _check_quantization(file_type: str) -> None:
    if file_type not in QUANTIZATIONS or file_type in _NEED_IMATRIX:
        offered = [name for name in _FILE_TYPES | QUANTIZATIONS if name not in _NEED_IMATRIX]
        raise ModelError(f"Safetensors cannot be converted to {file_type}. Choose from: {', '.join(offered)}.")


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
    total, done = sum(math.prod(tensor.shape) for tensor in tensors), 0
    with path.open("ab") as file, progress("Converting", total) as report:
        for tensor, stored_as in zip(tensors, types, strict=True):
            writer.write_padding(file, file.tell())
            for block in tensor.blocks():
                file.write(gguf.quantize(block, stored_as).tobytes())
                report(done := done + block.size)
        writer.write_padding(file, file.tell())
