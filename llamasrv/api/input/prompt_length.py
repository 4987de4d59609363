"""Refuses a prompt that is too long for the context, and one that is far too long without tokenizing it all."""

from __future__ import annotations

from collections.abc import Callable, Sized

from llamasrv.errors import ContextOverflowError

# Up to here a text is tokenized whole within a fraction of a second, and the error has the exact count.
_MAX_UNSCREENED_CHARACTERS = 2**18
_PIECE_CHARACTERS = 2**14
# Cutting a text inside a word or a special token adds fewer tokens than this.
_TOKENS_PER_CUT = 64


def overflow(n_ctx: int, count: str, param: str) -> ContextOverflowError:
    """Return the error for a prompt of `count` tokens that exceeds the context length."""
    # Clients such as litellm recognise an overflow by OpenAI's opening words.
    return ContextOverflowError(
        f"This model's maximum context length is {n_ctx} tokens. However, the prompt has "
        f"{count} tokens, which leaves no room for a reply. Shorten it, or raise n_ctx (or max_model_len, if set).",
        param,
    )


def check_length(text: str, encode: Callable[[str], Sized], *, n_ctx: int, param: str) -> None:
    """Tokenize a very long `text` piece by piece, and raise once it overflows. The caller checks shorter ones."""
    if len(text) <= max(_MAX_UNSCREENED_CHARACTERS, 6 * n_ctx):
        return
    count = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        count += len(encode(text[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT
        if count > n_ctx:
            raise overflow(n_ctx, f"{len(text)} characters and over {count}", param)
