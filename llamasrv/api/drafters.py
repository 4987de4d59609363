"""Reads the `draft` option."""

from __future__ import annotations

from llamasrv import native
from llamasrv.api.options import LLMOptions
from llamasrv.engine.drafts import Speculation


def load_speculation(context: native.Context, options: LLMOptions) -> Speculation | None:
    return None
