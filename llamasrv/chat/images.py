"""Carries images through a chat template, which takes only text."""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

from llamasrv.errors import RequestError

MOST_IMAGES = 500


class ImagePart(NamedTuple):
    source: object
    """As the caller gave it, and not yet read."""
    is_low_detail: bool
    place: str


class Images:
    """One chat's images. Their marks are digits, which no template changes, and too random for any text to forge."""

    def __init__(self) -> None:
        self._parts: dict[str, ImagePart] = {}

    def mark(self, part: ImagePart) -> str:
        if len(self._parts) == MOST_IMAGES:
            raise RequestError(
                f"A conversation may have {MOST_IMAGES} images, and {part.place} is one more.", part.place
            )
        mark = str(10**30 + secrets.randbelow(10**30))
        self._parts[mark] = part
        return mark

    def split(self, prompt: str) -> tuple[str, list[tuple[ImagePart, str]]]:
        """The text before the first image, and then each image with the text that follows it."""
        opening, *rest = re.split(f"({'|'.join(self._parts)})", prompt) if self._parts else [prompt]
        return opening, [(self._parts[mark], text) for mark, text in zip(rest[::2], rest[1::2], strict=True)]
