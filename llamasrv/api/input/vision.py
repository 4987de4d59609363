"""Puts placeholders for a chat's images among its tokens, and encodes the images when the engine reaches them.

A waiting request holds only its images' files, which are a fiftieth of their preprocessed tiles. An image within a
cached prefix is never encoded. The embeddings of the others go to an LRU cache, for when the text before them differs.
"""

from __future__ import annotations

import hashlib
import math
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import TYPE_CHECKING

import numpy as np

from llamasrv.api.input import prompt_length
from llamasrv.chat import ChatPrompt, ImagePart
from llamasrv.chat.prompt.images import UnreadableImageError
from llamasrv.engine.kv.media_spans import MediaSpans, Span
from llamasrv.engine.request import Prompt, TileFeed
from llamasrv.errors import RequestError
from llamasrv.native import Context
from llamasrv.native.context import Floats
from llamasrv.native.projector import Bitmap, Projector, Tile
from llamasrv.native.runtime import threadpool

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 256 * 2**20
MAX_ENCODER_CACHE_BYTES = 128 * 2**20
MAX_CACHED_SIZES = 4096

Encode = Callable[[], Floats]


@dataclass(frozen=True, eq=False)
class _ImageFile:
    part: ImagePart
    file: bytes
    digest: bytes

    def decode(self) -> Image:
        from llamasrv.api.input.images import decode

        return decode(self.file, self.part)


class ImageReader:
    """Reads the images of one request, each once, within the limits on their time, bytes and tokens."""

    def __init__(self, vision: Vision, salt: str | None) -> None:
        self._vision = vision
        self._salt = salt
        self._read: dict[str, tuple[_ImageFile, tuple[int, int]]] = {}
        self._start = time.monotonic()
        self._bytes = self._cells = 0

    def check(self, part: ImagePart) -> str | None:
        """Return why a tool's image is left out, if it is. An error would recur in each of an agent's turns."""
        try:
            if part.origin == "tool":
                self.read(part)
        except UnreadableImageError as error:
            return f"it {error.problem}"
        return None

    def read(self, part: ImagePart) -> tuple[_ImageFile, tuple[int, int]]:
        """Return an image's file and the size to encode it at. Raises as soon as the images overflow the context."""
        # Pillow takes as long to import as a small model to load.
        from llamasrv.api.input.images import FETCH_SECONDS, read_file

        if part.place not in self._read:
            vision = self._vision
            file = read_file(part, vision.hosts, self._start + FETCH_SECONDS)
            self._bytes += len(file)
            if self._bytes > MAX_FILE_BYTES:
                raise RequestError(f"A conversation's images may have {MAX_FILE_BYTES // 2**20} MiB.", part.place)
            digest = hashlib.sha256(ascii((self._salt, part.is_low_detail)).encode())
            digest.update(file)
            image = _ImageFile(part, file, digest.digest())
            size = vision.size(image)
            self._cells += sum(vision.cells(size))
            if self._cells > vision.n_ctx:
                raise prompt_length.overflow(vision.n_ctx, f"images of over {self._cells}", "messages")
            self._read[part.place] = image, size
        return self._read[part.place]


class Vision:
    """The image input of one model. Callers' threads run `prompt`, and the engine's runs the feeds that it returns.

    The feeds leave the encoding to a separate thread, which alone uses the encoder and its cache.
    """

    def __init__(self, projector: Projector, hosts: Sequence[str], *, n_ctx: int, n_batch: int) -> None:
        self._projector = projector
        self.hosts = [host.lower() for host in hosts]
        self.n_ctx = n_ctx
        self._n_batch = n_batch
        self._sizes: dict[bytes, tuple[int, int]] = {}
        self._encoder = ThreadPoolExecutor(1, "llamasrv-image")
        self._encoder_cache: OrderedDict[bytes, Floats] = OrderedDict()
        self._encoder_cache_bytes = 0
        self._preprocessed: tuple[_ImageFile, list[Tile]] | None = None
        """The image that is being encoded, and its tiles with their pixels."""

    def prompt(self, chat_prompt: ChatPrompt, reader: ImageReader) -> Prompt:
        """Return a rendered chat's tokens with its images' placeholders, spans and feeds."""
        images, sizes = zip(*(reader.read(part) for _, part in chat_prompt.images), strict=True)
        # The text before each image, and after the last.
        texts = [
            chat_prompt.tokens[start:end] for start, end in pairwise([0, *(at for at, _ in chat_prompt.images), None])
        ]
        bitmaps = [Bitmap(len(text), size) for text, size in zip(texts, sizes, strict=False)]
        tokens, feeds, position_lag = [*texts[0]], {}, 0
        for index, (image, pieces) in enumerate(zip(images, self._projector.tokenize(bitmaps), strict=True)):
            tiles = count()
            for piece in pieces:
                if isinstance(piece, int):
                    tokens.append(piece)
                    continue
                number = next(tiles)
                key = b"%b %d %d" % (image.digest, number, piece.cells)
                embeddings = partial(self._embeddings, key, partial(self._encode, image, bitmaps[: index + 1], number))
                span = Span(len(tokens), len(tokens) + piece.cells, piece.advance)
                decode = partial(self._decode, piece, len(tokens) - position_lag)
                feeds[span] = TileFeed(partial(self._encoder.submit, embeddings), decode)
                tokens += _placeholder_ids(key, piece.cells)
                position_lag += piece.cells - piece.advance
            tokens += texts[index + 1]
        if tokens[-1] < 0:
            raise RequestError("The chat template ends the prompt with an image, so no reply can follow.", "messages")
        return Prompt(tokens, MediaSpans(feeds), feeds, self._projector.is_causal)

    def cells(self, size: tuple[int, int]) -> list[int]:
        """Return the cells of each tile of an image of `size`."""
        return [tile.cells for tile in _tiles(self._projector.tokenize([Bitmap(0, size)])[0])]

    def _scaled_to_batch(self, size: tuple[int, int], place: str) -> tuple[int, int]:
        """Return `size`, scaled down if the model needs each tile in one batch and a tile would not fit."""
        if self._projector.is_causal or max(self.cells(size)) <= self._n_batch:
            return size

        def scaled(longer_side: int) -> tuple[int, int]:
            width, height = (math.ceil(side * longer_side / max(size)) for side in size)
            return width, height

        sides = range(1, max(size))
        longest = bisect_right(sides, self._n_batch, key=lambda side: max(self.cells(scaled(side))))
        if not longest:
            problem = f"takes {max(self.cells(size))} tokens, which this model needs in one pass and cannot shrink"
            raise RequestError(f"{place} {problem} to {self._n_batch}. Raise n_batch.", place)
        return scaled(longest)

    def size(self, image: _ImageFile) -> tuple[int, int]:
        """Return the size to encode an image at. A new one is decoded whole, to refuse a damaged one early."""
        if (size := self._sizes.get(image.digest)) is None:
            if len(self._sizes) >= MAX_CACHED_SIZES:
                self._sizes.clear()
            size = self._sizes[image.digest] = self._scaled_to_batch(image.decode().size, image.part.place)
        return size

    def _decode(self, tile: Tile, position: int, embeddings: Floats, context: Context, seq: int, cells: slice) -> None:
        self._projector.decode(context, seq, embeddings[cells], self._projector.positions(tile, position)[:, cells])

    def _embeddings(self, key: bytes, encode: Encode) -> Floats:
        if key not in self._encoder_cache:
            self._encoder_cache[key] = encode()
            self._encoder_cache_bytes += self._encoder_cache[key].nbytes
            # The newest entry stays, however large, since its tile may be decoded in several batches.
            while self._encoder_cache_bytes > MAX_ENCODER_CACHE_BYTES and len(self._encoder_cache) > 1:
                self._encoder_cache_bytes -= self._encoder_cache.popitem(last=False)[1].nbytes
        self._encoder_cache.move_to_end(key)
        return self._encoder_cache[key]

    def _encode(self, image: _ImageFile, bitmaps: list[Bitmap], number: int) -> Floats:
        if not (self._preprocessed and self._preprocessed[0] is image):
            self._preprocessed = None
            with_pixels = bitmaps[-1]._replace(pixels=image.decode().resize(bitmaps[-1].size).tobytes())
            self._preprocessed = image, _tiles(self._projector.tokenize([*bitmaps[:-1], with_pixels])[-1])
        tile, *later = self._preprocessed[1][number:]
        if not later:
            self._preprocessed = None
        threadpool.start_work()
        try:
            return self._projector.encode(tile)
        finally:
            threadpool.end_work()


def _tiles(pieces: list[int | Tile]) -> list[Tile]:
    return [piece for piece in pieces if isinstance(piece, Tile)]


def _placeholder_ids(key: bytes, count: int) -> list[int]:
    """Return negative token ids that depend on `key`, so that the prefix cache tells images apart."""
    ids: list[int] = (np.frombuffer(hashlib.shake_128(key).digest(4 * count), np.int32) | -(2**31)).tolist()
    return ids
