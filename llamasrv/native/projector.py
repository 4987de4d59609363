"""The multimodal projector (mmproj), through libmtmd: splits images into tiles, and encodes tiles into embeddings."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import DecodeError, ModelError, RequestError
from llamasrv.native import raw
from llamasrv.native import raw_mtmd as mtmd
from llamasrv.native.context import Context, Floats
from llamasrv.native.kernels import selection
from llamasrv.native.model import Model
from llamasrv.native.runtime import logs
from llamasrv.native.runtime.gguf_header import read_contents
from llamasrv.native.runtime.handles import Handle, Owner

# DeepSeek-V4 aligns an image to blocks of this many cells, so the text before it counts modulo this.
_ALIGNMENT = 4


class Bitmap(NamedTuple):
    """An image of a prompt."""

    text_before: int
    """The tokens of text since the image before it."""
    size: tuple[int, int]
    pixels: bytes | None = None
    """Rows of RGB. Without them the image can still be tokenized, which is fast, but not encoded."""


class Tile:
    """One of mtmd's image chunks. It fills `cells` cells of the KV cache, and takes up `advance` positions."""

    def __init__(self, chunks: Handle, address: int) -> None:
        self._chunks = chunks
        self._as_parameter_ = ctypes.c_void_p(address)
        self.cells = mtmd.mtmd_input_chunk_get_n_tokens(self)
        self.advance = mtmd.mtmd_input_chunk_get_n_pos(self)


class Projector(Owner):
    """An `mtmd_context`. Any thread may `tokenize`, but only one at a time may `encode`."""

    def __init__(
        self, model: Model, path: Path, *, n_threads: int, flash_attn: bool | None, own_kernels: bool = True
    ) -> None:
        params = mtmd.mtmd_context_params_default()
        # Left to choose, mtmd might take another model's RPC worker.
        params.device = next((gpu.address for gpu in model.gpus if gpu.backend != "RPC"), None)
        params.n_threads, params.use_gpu, params.print_timings = n_threads, bool(params.device), False
        params.flash_attn_type = raw.LLAMA_FLASH_ATTN_TYPE_AUTO if flash_attn is None else flash_attn
        executor = selection.new_executor(read_contents(path).bytes_by_type) if own_kernels else None
        with logs.captured_errors() as errors, executor.adopting() if executor else nullcontext():
            address = mtmd.mtmd_init_from_file(os.fsencode(path), model._handle, params)
        if not address:
            raise ModelError(f"Cannot use {path} as the projector of {model.path.name}: {logs.reason(errors)}")
        super().__init__(address, mtmd.mtmd_free, model, *([executor.handle] if executor else []))
        self.supports_vision = mtmd.mtmd_support_vision(address)
        """Some projectors are for audio only."""
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(address, None)
        """If not, each cell of a tile attends to all the others, so they need to be in one batch."""
        self._uses_mrope = mtmd.mtmd_decode_use_mrope(address)
        self._n_embd = raw.llama_model_n_embd_inp(model._handle)
        self._separator = model.vocab.eos or min(model.vocab.eog)
        self._separator_text = model.vocab.piece(self._separator)
        if self.supports_vision and raw.LLAMA_TOKEN_NULL in self.tokenize([Bitmap(0, (2048, 2048))])[0]:
            raise ModelError(f"{path} is for another model: {model.path.name} lacks the tokens that go around images.")

    def tokenize(self, bitmaps: Sequence[Bitmap]) -> list[list[int | Tile]]:
        """Return, for each image of a prompt, its tiles and the tokens that the model wants around them.

        All go in one call because some models number their images.
        """
        parts = []
        for text_before, size, pixels in bitmaps:
            text = self._separator_text * ((text_before - 1) % _ALIGNMENT + 1)
            separator = mtmd.mtmd_input_text(text, len(text), False, True)
            data = ctypes.cast(pixels or 0, ctypes.POINTER(ctypes.c_ubyte))  # type: ignore[arg-type]
            bitmap = Handle(mtmd.mtmd_bitmap_init(*size, data), mtmd.mtmd_bitmap_free)
            parts += [
                mtmd.mtmd_input_part(ctypes.pointer(separator)),
                mtmd.mtmd_input_part(None, bitmap._as_parameter_),
            ]
            parts[-1].owner = bitmap
        pointers = (ctypes.POINTER(mtmd.mtmd_input_part) * len(parts))(*map(ctypes.pointer, parts))
        chunks = Handle(mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_chunks_free)
        with logs.captured_errors() as errors:
            if mtmd.mtmd_tokenize_from_parts(self._handle, chunks, pointers, len(parts), False):
                raise RequestError(f"The model cannot take these images: {logs.reason(errors)}", "messages")
        images: list[list[int | Tile]] = []
        for piece in _pieces(chunks):
            if piece != self._separator:
                images[-1].append(piece)
            elif not images or images[-1]:
                images.append([])
        return images

    def encode(self, tile: Tile) -> Floats:
        """Run the vision encoder, and return an embedding for each of the tile's cells."""
        handle = self._handle
        with logs.captured_errors() as errors:
            if mtmd.mtmd_encode_chunk(handle, tile):
                raise DecodeError(f"The image could not be encoded: {logs.reason(errors)}")
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(handle), (tile.cells, self._n_embd)).copy()

    def positions(self, tile: Tile, first: int) -> NDArray[np.int32]:
        """Return the positions of a tile that starts at `first`: a column a cell, with one row or for M-RoPE four."""
        if not self._uses_mrope:
            return np.arange(first, first + tile.cells, dtype=np.int32)[None]
        image = mtmd.mtmd_input_chunk_get_tokens_image(tile)
        positions = (mtmd.mtmd_image_tokens_get_decoder_pos(image, first, cell) for cell in range(tile.cells))
        return np.array([(at.t, at.y, at.x, at.z) for at in positions], np.int32).T

    def decode(self, context: Context, seq: int, embeddings: Floats, positions: NDArray[np.int32]) -> None:
        """Append embeddings to a sequence, in one batch."""
        count = len(embeddings)
        if not (0 < count <= context.n_batch and embeddings.shape[1] == self._n_embd and positions.shape[1] == count):
            raise RequestError(f"{count} cells of an image do not fit a batch of {context.n_batch}.", "n_batch")
        handle = context._checked(seq)
        with context._lock:
            raw.llama_set_causal_attn(handle, self.is_causal)
            try:
                context._native_batch.set_embeddings(seq, embeddings, positions)
                context._process([])
                context.synchronize()
            finally:
                raw.llama_set_causal_attn(handle, True)


def _pieces(chunks: Handle) -> Iterator[int | Tile]:
    for index in range(mtmd.mtmd_input_chunks_size(chunks)):
        chunk, count = mtmd.mtmd_input_chunks_get(chunks, index), ctypes.c_size_t()
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            yield from mtmd.mtmd_input_chunk_get_tokens_text(chunk, count)[: count.value]
        else:
            yield Tile(chunks, chunk)
