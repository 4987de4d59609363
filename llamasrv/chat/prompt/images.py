"""Carries images through a chat template, which takes only text, by replacing them with placeholders."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from typing import Literal, NamedTuple

from llamasrv.errors import RequestError

MAX_IMAGES = 500

Origin = Literal["question", "history", "tool"]
"""Where a part of a message is: in what the user asks now, in an earlier message, or in a tool's result."""


class ImagePart(NamedTuple):
    """An image in a message."""

    source: object
    """The image or its URL as the caller gave it, not yet loaded."""
    is_low_detail: bool
    place: str
    """Its path in the request, such as `messages[0].content[1]`, for error messages."""
    origin: Origin = "question"


class UnreadableImageError(RequestError):
    """An image cannot be read or decoded."""

    problem = ""
    """The message's predicate, which does not name the image's place."""


ImageCheck = Callable[[ImagePart], str | None]
"""Returns why the model cannot take an image, if a line of text is to stand in its place."""


def left_out(what: str, reason: str) -> str:
    """Return the line that tells the model of a part that it cannot take."""
    return f"[{what} is left out here, as {reason}.]"


class ImagePlaceholders:
    """The images of one conversation, by placeholder.

    A placeholder is a long random number: no template changes digits, and no message can forge it.
    """

    def __init__(self, check: ImageCheck | None = None) -> None:
        self._check = check
        self._parts: dict[str, ImagePart] = {}

    def add(self, part: ImagePart) -> str:
        """Record an image and return the placeholder that stands for it in the text, or else why it is left out."""
        if self._check and (reason := self._check(part)):
            return f"\n{left_out('An image', reason)}\n"
        if len(self._parts) == MAX_IMAGES:
            raise RequestError(
                f"A conversation may have {MAX_IMAGES} images, and {part.place} is one more.", part.place
            )
        placeholder = str(10**30 + secrets.randbelow(10**30))
        self._parts[placeholder] = part
        return placeholder

    def split(self, prompt: str) -> tuple[str, list[tuple[ImagePart, str]]]:
        """Return the text before the first image, and each image with the text that follows it."""
        opening, *rest = re.split(f"({'|'.join(self._parts)})", prompt) if self._parts else [prompt]
        return opening, [
            (self._parts[placeholder], text) for placeholder, text in zip(rest[::2], rest[1::2], strict=True)
        ]
