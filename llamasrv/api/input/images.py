"""Reads and decodes the images of messages. Each limit is checked before the work that it guards."""

from __future__ import annotations

import base64
import io
import os
import struct
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from llamasrv.chat import ImagePart
from llamasrv.chat.prompt.images import UnreadableImageError
from llamasrv.errors import RequestError

MAX_BYTES = 20 * 2**20
# This limit admits a phone's photo of 50 megapixels.
MAX_PIXELS = 2**26
MAX_ASPECT_RATIO = 200
# Pillow has more formats, but some of those run other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "ICO", "JPEG2000", "PPM")
# OpenAI's `detail: low` scales an image down to fit this size.
LOW_DETAIL = (512, 512)
FETCH_SECONDS = 30

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf")


def read_file(part: ImagePart, hosts: Sequence[str], deadline: float) -> bytes:
    """Return an image's encoded bytes. A string is never taken for a path, since any client can send strings."""
    source = part.source
    if isinstance(source, Image.Image):
        _check_size(source, part)
        _upright_rgb(source).save(buffer := io.BytesIO(), "BMP")
        return buffer.getvalue()
    if isinstance(source, bytes):
        data = source
    elif isinstance(source, os.PathLike):
        data = _from_path(Path(source), part)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        data = _from_data_url(source, part)
    elif isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
        data = _fetch(source, hosts, deadline, part)
    else:
        _refuse(part, "must be a URL, as in data:image/png;base64,..., or in Python a Path, bytes or a PIL image")
    if len(data) > MAX_BYTES:
        _refuse(part, f"is larger than {MAX_BYTES // 2**20} MiB")
    return data


def decode(data: bytes, part: ImagePart) -> Image.Image:
    """Decode an image as a viewer would show it: upright, on white, and of an animation the first frame."""
    try:
        with Image.open(io.BytesIO(_without_harmless_damage(data)), formats=FORMATS) as image:
            _check_size(image, part)
            rgb = _upright_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        _refuse(part, f"has more than {MAX_PIXELS:,} pixels")
    except UnidentifiedImageError:
        _refuse(part, f"is none of {', '.join(FORMATS)}")
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        _refuse(part, f"is damaged: {error}")
    if part.is_low_detail:
        rgb.thumbnail(LOW_DETAIL)
    return rgb


def _check_size(image: Image.Image, part: ImagePart) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS:
        _refuse(part, f"has {width} by {height} pixels, which is more than {MAX_PIXELS:,}")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        _refuse(part, f"has {width} by {height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other")


def _without_harmless_damage(data: bytes) -> bytes:
    """Mend what viewers overlook and Pillow refuses: a JPEG without its end marker, and a PNG's bad metadata."""
    if data.startswith(b"\xff\xd8"):
        return data + b"\xff\xd9"
    if not data.startswith(_PNG_SIGNATURE):
        return data
    kept, position = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        if kind in _PNG_PICTURE_CHUNKS:
            kept.append(data[position : position + 12 + size])
        position += 12 + size
    return b"".join(kept)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    # Damaged EXIF fails in many ways, so only the orientation is read, and nothing else is written back.
    exif = Image.Exif()
    with suppress(Exception):
        exif[ExifTags.Base.Orientation] = int(image.getexif()[ExifTags.Base.Orientation])
    if image.mode.startswith(("I", "F")):
        # Converting would clip their levels, which go up to 65,535, or as floats to 1.
        levels = np.asarray(image)
        scale = 1 / 257 if image.mode != "F" else 255 if levels.max() <= 1 else 1
        image = Image.fromarray((levels * scale).round().clip(0, 255).astype(np.uint8))
    if exif:
        image = image.copy()
        image.info["exif"] = exif.tobytes()
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_path(path: Path, part: ImagePart) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        _refuse(part, f"cannot be read: {error}")


def _from_data_url(url: str, part: ImagePart) -> bytes:
    head, _, encoded = url.partition(",")
    if not head.lower().endswith(";base64"):
        _refuse(part, "must be in base64, as in data:image/png;base64,...")
    try:
        # Either alphabet will do, with or without padding. Any other character is an error, and is never skipped.
        digits = "".join(unquote(encoded[: 2 * MAX_BYTES]).split()).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError as error:
        _refuse(part, f"is not valid base64: {error}")


def _fetch(url: str, hosts: Sequence[str], deadline: float, part: ImagePart) -> bytes:
    class ListedHostsOnly(urllib.request.BaseHandler):
        """Sees each request before it is sent, those of redirects too, and the very host that it would go to."""

        def http_request(self, request: urllib.request.Request) -> Any:
            if request.type == "ftp" or request.host.lower() not in hosts:
                advice = "Send it as a data URL, or have the operator list the host in image_hosts"
                _refuse(part, f"leads to {request.host[:100]!r}. {advice}")
            return request

        https_request = ftp_request = http_request

    data = bytearray()
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "llamasrv"})
        with urllib.request.build_opener(ListedHostsOnly).open(request, timeout=FETCH_SECONDS / 3) as response:
            while len(data) <= MAX_BYTES and (piece := response.read1(2**20)):
                data += piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"a request's images have {FETCH_SECONDS} s in all")
    except RequestError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        _refuse(part, f"cannot be fetched: {error}")
    return bytes(data)


def _refuse(part: ImagePart, problem: str) -> NoReturn:
    error = UnreadableImageError(f"{part.place} {problem}.", part.place)
    error.problem = problem
    raise error from None
