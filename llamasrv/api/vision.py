"""Puts a chat's images among its tokens, and encodes them when the engine gets there.

A waiting request holds only its images' files, which are a fiftieth of their tiles. An image within a cached prefix
is never encoded, and the rows of the others are kept for when the prefix before them differs.
"""

from __future__ import annotations

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import TYPE_CHECKING

import numpy as np

from llamasrv.api import lengths
from llamasrv.chat import ImagePart, Turn
from llamasrv.engine.layout import Layout, Span
from llamasrv.engine.reply import Prompt
from llamasrv.errors import RequestError
from llamasrv.native import Context
from llamasrv.native._projector import Bitmap, Projector, Tile
from llamasrv.native.context import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_FILE_BYTES = 256 * 2**20
ENCODED_BYTES = 128 * 2**20
REMEMBERED_SIZES = 4096

Encode = Callable[[], Floats]


@dataclass(frozen=True, eq=False)
class _Picture:
    part: ImagePart
    file: bytes
    digest: bytes

    def decode(self) -> Image:
        from llamasrv.api.pictures import decode

        return decode(self.file, self.part)


class Vision:
    """Callers' threads run `prompt`, and the engine's runs the feeds that it returns."""

    def __init__(self, projector: Projector, hosts: Sequence[str], *, n_ctx: int, n_batch: int) -> None:
        self._projector = projector
        self._hosts = [host.lower() for host in hosts]
        self._n_ctx = n_ctx
        self._n_batch = n_batch
        self._sizes: dict[bytes, tuple[int, int]] = {}
        self._encoded: OrderedDict[bytes, Floats] = OrderedDict()
        self._encoded_bytes = 0
        self._open: tuple[_Picture, list[Tile]] | None = None
        """The image that is being encoded, cut up for real."""

    def prompt(self, turn: Turn, salt: str | None) -> Prompt:
        pictures = self._read([part for _, part in turn.images], salt)
        texts = [turn.tokens[start:end] for start, end in pairwise([0, *(at for at, _ in turn.images), None])]
        bitmaps = list(map(Bitmap, map(len, texts), self._sizes_that_fit(pictures)))
        tokens, feeds, shortfall = [*texts[0]], {}, 0
        for index, (picture, pieces) in enumerate(zip(pictures, self._projector.cut(bitmaps), strict=True)):
            tiles = count()
            for piece in pieces:
                if isinstance(piece, int):
                    tokens.append(piece)
                    continue
                number = next(tiles)
                key = b"%b %d %d" % (picture.digest, number, piece.cells)
                rows = partial(self._rows, key, partial(self._encode, picture, bitmaps[: index + 1], number))
                span = Span(len(tokens), len(tokens) + piece.cells, piece.advance)
                feeds[span] = partial(self._feed, rows, piece, len(tokens) - shortfall)
                tokens += _stand_ins(key, piece.cells)
                shortfall += piece.cells - piece.advance
            tokens += texts[index + 1]
        if tokens[-1] < 0:
            raise RequestError("The chat template ends the prompt with an image, so no reply can follow.", "messages")
        return Prompt(tokens, Layout(feeds), feeds)

    def _read(self, parts: Sequence[ImagePart], salt: str | None) -> list[_Picture]:
        # Pillow takes as long to import as a small model to load.
        from llamasrv.api.pictures import FETCH_SECONDS, read_file

        pictures, total, deadline = [], 0, time.monotonic() + FETCH_SECONDS
        for part in parts:
            file = read_file(part, self._hosts, deadline)
            if (total := total + len(file)) > MOST_FILE_BYTES:
                raise RequestError(f"A conversation's images may have {MOST_FILE_BYTES // 2**20} MiB.", part.place)
            digest = hashlib.sha256(ascii((salt, part.is_low_detail)).encode())
            digest.update(file)
            pictures.append(_Picture(part, file, digest.digest()))
        return pictures

    def _sizes_that_fit(self, pictures: Sequence[_Picture]) -> Iterator[tuple[int, int]]:
        """Stops at the first image too many, so that those after it are not decoded in vain."""
        cells = 0
        for picture in pictures:
            size = self._size(picture)
            for tile in _tiles(self._projector.cut([Bitmap(0, size)])[0]):
                if (cells := cells + tile.cells) > self._n_ctx:
                    raise lengths.overflow(self._n_ctx, f"images of over {cells}", "messages")
                if tile.cells > self._n_batch and not self._projector.is_causal:
                    problem = f"takes {tile.cells} tokens, which this model needs in one pass. Raise n_batch to that"
                    raise RequestError(f"{picture.part.place} {problem}.", picture.part.place)
            yield size

    def _size(self, picture: _Picture) -> tuple[int, int]:
        """A new image is decoded whole, so that a damaged one is refused before the reply begins."""
        if (size := self._sizes.get(picture.digest)) is None:
            if len(self._sizes) >= REMEMBERED_SIZES:
                self._sizes.clear()
            size = self._sizes[picture.digest] = picture.decode().size
        return size

    def _feed(self, rows: Encode, tile: Tile, position: int, context: Context, seq: int, cells: slice) -> None:
        self._projector.decode(context, seq, rows()[cells], self._projector.positions(tile, position)[:, cells])

    def _rows(self, key: bytes, encode: Encode) -> Floats:
        if key not in self._encoded:
            self._encoded[key] = encode()
            self._encoded_bytes += self._encoded[key].nbytes
            # The newest stays, however large: it may take several passes.
            while self._encoded_bytes > ENCODED_BYTES and len(self._encoded) > 1:
                self._encoded_bytes -= self._encoded.popitem(last=False)[1].nbytes
        self._encoded.move_to_end(key)
        return self._encoded[key]

    def _encode(self, picture: _Picture, bitmaps: list[Bitmap], number: int) -> Floats:
        if not (self._open and self._open[0] is picture):
            self._open = None
            real = bitmaps[-1]._replace(pixels=picture.decode().tobytes())
            self._open = picture, _tiles(self._projector.cut([*bitmaps[:-1], real])[-1])
        tile, *later = self._open[1][number:]
        if not later:
            self._open = None
        return self._projector.encode(tile)


def _tiles(pieces: list[int | Tile]) -> list[Tile]:
    return [piece for piece in pieces if isinstance(piece, Tile)]


def _stand_ins(key: bytes, count: int) -> list[int]:
    ids: list[int] = (np.frombuffer(hashlib.shake_128(key).digest(4 * count), np.int32) | -(2**31)).tolist()
    return ids
