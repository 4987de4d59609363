"""Builds fill-in-the-middle prompts, token for token as llama-server lays them out.

    [REPOSITORY]myproject  [FILE]name text ...  [FILE]filename  [PREFIX]prefix[SUFFIX]suffix[MIDDLE]

llama-server cuts the prefix and the suffix to fit one batch. Here nothing is cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial

from llamasrv import native
from llamasrv.api.input import prompt_length
from llamasrv.api.options import InfillFile
from llamasrv.chat.prompt.tokenizer import PromptTokenizer
from llamasrv.errors import RequestError

# This text separates files if the model has no token for that.
_SNIPPET_SEPARATOR = "\n\n--- snippet ---\n\n"


class Infill:
    """A vocabulary's fill-in-the-middle format. Special tokens in the caller's text stay text."""

    def __init__(self, vocab: native.Vocab, n_ctx: int) -> None:
        self._vocab = vocab
        self._n_ctx = n_ctx
        self._markers = vocab.infill_tokens

    def frame(self, suffix: str, files: Sequence[InfillFile]) -> tuple[list[int], list[int]]:
        """Return the tokens that go before a prefix, and those that go after it."""
        markers, vocab = self._markers, self._vocab
        if markers.prefix is None or markers.suffix is None or markers.middle is None:
            raise RequestError(
                "This model has no fill-in-the-middle tokens. Leave out suffix, or use a model that was trained for "
                "it, such as Qwen2.5-Coder or Granite 4.",
                "suffix",
            )
        bos = [vocab.bos] if vocab.adds_bos and vocab.bos is not None else []
        after = [markers.suffix, *self.encode(suffix, "suffix"), markers.middle]
        return [*self._other_files(files), *bos, markers.prefix], after

    def encode(self, text: str, param: str) -> list[int]:
        """Tokenize the caller's `text`, without any special token."""
        encode = partial(self._tokenizer.encode_text, continues=False)
        prompt_length.check_length(text, encode, n_ctx=self._n_ctx, param=param)
        return encode(text)

    def _other_files(self, files: Sequence[InfillFile]) -> list[int]:
        repository, separator = self._markers.repository, self._markers.file
        encode = partial(self.encode, param="infill_context")
        tokens = [] if repository is None else [repository, *encode("myproject\n")]
        for file in files:
            if len(tokens) > self._n_ctx:
                raise prompt_length.overflow(self._n_ctx, f"over {len(tokens)}", "infill_context")
            tokens += encode(_SNIPPET_SEPARATOR) if separator is None else [separator, *encode(f"{file['filename']}\n")]
            tokens += encode(file["text"])
        return tokens if separator is None else [*tokens, separator, *encode("filename\n")]

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._vocab, "")
