"""`Llama`."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from llamasrv import LLM, Embedder, native
from llamasrv.api.wire import Json, envelope
from llamasrv.compat import calls
from llamasrv.compat.settings import (
    FRESH_SEEDS,
    REFUSED_IN_PYTHON,
    Refusals,
    asking,
    load_options,
    typed,
    without_refused,
)
from llamasrv.errors import RequestError
from llamasrv.models import resolve
from llamasrv.native.model import ModelOptions

# llama-cpp-python's defaults, where they differ from ours.
COMPLETION_TOKENS = 16
CHAT_TEMPERATURE = 0.2

_ADAPTER = "lora_path"
_POOLING: dict[int, Any] = {-1: None, 1: "mean", 2: "cls", 3: "last", 4: "rank"}
_EMBEDDER_OPTIONS = ("n_ctx", "n_batch", "n_threads", *ModelOptions.__annotations__)
_HUB_CACHE = "Files go to the Hub's cache: set HF_HOME to move it."
_REFUSED_DOWNLOADS: Refusals = {
    "local_dir": (None, _HUB_CACHE),
    "cache_dir": (None, _HUB_CACHE),
    "local_dir_use_symlinks": ("auto", _HUB_CACHE),
}
_MISSING = {
    **dict.fromkeys(
        ("eval", "sample", "generate", "scores", "eval_logits", "eval_tokens", "input_ids", "n_tokens", "ctx", "model"),
        "Write your own loop with llamasrv.native.",
    ),
    **dict.fromkeys(("save_state", "load_state", "set_cache"), "Prompt prefixes are cached without being asked."),
    "tokenizer": "Use tokenize and detokenize.",
    "create_chat_completion_openai_v1": "Use create_chat_completion, or the openai package with `llamasrv serve`.",
}


class Llama:
    """llama-cpp-python's class, as a thin layer over `LLM`, or over `Embedder` if `embedding` is true."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        embedding: bool = False,
        pooling_type: int = -1,
        vocab_only: bool = False,
        seed: int | None = None,
        last_n_tokens_size: int | None = None,
        lora_path: str | os.PathLike[str] | None = None,
        lora_scale: float = 1.0,
        **settings: Any,
    ) -> None:
        self.model_path = os.fspath(model_path)
        self.set_seed(seed)
        self._every_call = {"repeat_last_n": last_n_tokens_size, "lora": _ADAPTER if lora_path else None}
        options = load_options(settings, REFUSED_IN_PYTHON)
        if lora_path:
            if embedding or "lora" in options:
                raise RequestError("lora_path is not supported beside embedding=True or lora.", "lora_path")
            options["lora"] = {_ADAPTER: f"{os.fspath(lora_path)}:{typed('lora_scale', float, lora_scale)}"}
        self._runner: LLM | Embedder | None = None
        with ExitStack() as opened:
            if not vocab_only:
                self._runner = _embedder(model_path, pooling_type, options) if embedding else LLM(model_path, **options)
                opened.callback(self._runner.close)
            if isinstance(self._runner, LLM):
                self._model = self._runner.model
            else:
                path = self._runner.path if self._runner else resolve(model_path)
                self._model = opened.enter_context(native.Model(path, vocab_only=True))
            self._opened = opened.pop_all()
        self.metadata = self._model.metadata

    @classmethod
    def from_pretrained(
        cls, repo_id: str, filename: str | None = None, additional_files: Sequence[str] = (), **settings: Any
    ) -> Self:
        """`filename` may be a pattern. The other parts of a split model come along without `additional_files`."""
        return cls(f"{repo_id}:{filename}" if filename else repo_id, **without_refused(settings, _REFUSED_DOWNLOADS))

    @overload
    def create_completion(
        self, prompt: str | Sequence[int], *, stream: Literal[False] = False, **arguments: Any
    ) -> Json: ...
    @overload
    def create_completion(self, prompt: str | Sequence[int], *, stream: bool, **arguments: Any) -> Iterator[Json]: ...
    def create_completion(
        self, prompt: str | Sequence[int], *, stream: bool = False, **arguments: Any
    ) -> Json | Iterator[Json]:
        head = envelope("cmpl", "text_completion", arguments.pop("model", None) or self.model_path)
        options = self._options({"max_tokens": COMPLETION_TOKENS, **arguments})
        reply = self._llm().stream_complete(prompt, **options)
        offset = len(prompt) if isinstance(prompt, str) and not options.get("echo") else 0
        return calls.completion_chunks(head, reply, offset) if stream else calls.completion(head, reply.result, offset)

    __call__ = create_completion

    @overload
    def create_chat_completion(
        self, messages: Sequence[Mapping[str, Any]], *, stream: Literal[False] = False, **arguments: Any
    ) -> Json: ...
    @overload
    def create_chat_completion(
        self, messages: Sequence[Mapping[str, Any]], *, stream: bool, **arguments: Any
    ) -> Iterator[Json]: ...
    def create_chat_completion(
        self, messages: Sequence[Mapping[str, Any]], *, stream: bool = False, **arguments: Any
    ) -> Json | Iterator[Json]:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        head = envelope("chatcmpl", kind, arguments.pop("model", None) or self.model_path)
        alternatives = arguments.pop("top_logprobs", None) or 0
        arguments["logprobs"] = alternatives if arguments.get("logprobs") else None
        reply = self._llm().stream(messages, **self._options({"temperature": CHAT_TEMPERATURE, **arguments}))
        return calls.chat_chunks(head, reply) if stream else calls.chat_completion(head, reply.result)

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        rows, count = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [{"object": "embedding", "embedding": row, "index": index} for index, row in enumerate(rows)],
            "model": model or self.model_path,
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def embed(
        self, input: str | Sequence[str], normalize: bool = False, truncate: bool = False, return_count: bool = False
    ) -> Any:
        """An input that is too long is an error, unless `truncate` asks for it to be cut."""
        if not isinstance(self._runner, Embedder):
            raise RequestError("Create this Llama with embedding=True to embed with it.", "embedding")
        texts = [input] if isinstance(input, str) else input
        cut = [self._model.vocab.encode(text)[: self._runner.n_ctx] for text in texts] if truncate else None
        counts: list[int] = []
        rows = self._runner.embed(cut or texts, normalize=normalize, on_usage=counts.append).tolist()
        found = rows[0] if isinstance(input, str) else rows
        return (found, sum(counts)) if return_count else found

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        try:
            decoded = str(text, "utf-8")
        except (TypeError, UnicodeDecodeError) as error:
            raise RequestError(f"tokenize takes UTF-8 bytes: {error}", "text") from None
        return self._model.vocab.encode(decoded, add_special=add_bos, parse_special=special)

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """Each token has the same bytes wherever it stands, so `prev_tokens` changes nothing."""
        vocab = self._model.vocab
        ids = vocab.check(tokens)
        data = b"".join(vocab.piece(token, special=special) for token in ids)
        return data.removeprefix(b" ") if ids[:1] == [vocab.bos] else data

    def set_seed(self, seed: int | None) -> None:
        """Later calls that give no seed of their own each take the next of a series that this one fixes."""
        self._seeds = None if seed is None or seed in FRESH_SEEDS else random.Random(seed)

    def reset(self) -> None:
        """No call depends on an earlier one, so every call already starts as if after a reset."""

    def n_ctx(self) -> int:
        return self._runner.n_ctx if self._runner else 0

    def n_embd(self) -> int:
        return self._runner.n_embd if isinstance(self._runner, Embedder) else int(self._model.n_embd)

    def n_vocab(self) -> int:
        return self._model.vocab.size

    def token_bos(self) -> int:
        return native.raw.LLAMA_TOKEN_NULL if (token := self._model.vocab.bos) is None else token

    def token_eos(self) -> int:
        return native.raw.LLAMA_TOKEN_NULL if (token := self._model.vocab.eos) is None else token

    def close(self) -> None:
        self._opened.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"Llama.{name} is not supported. {_MISSING.get(name, 'See docs/migrating.md.')}")

    def _llm(self) -> LLM:
        if not isinstance(self._runner, LLM):
            raise RequestError("A Llama made with embedding or vocab_only cannot generate. Create another without.")
        return self._runner

    def _options(self, arguments: Json) -> Json:
        if arguments.get("seed") is None and self._seeds:
            arguments["seed"] = self._seeds.getrandbits(31)
        return calls.call_options({**self._every_call, **arguments})


def _embedder(model: str | os.PathLike[str], pooling_type: int, options: Json) -> Embedder:
    if pooling_type not in _POOLING:
        advice = "Use 1 (mean), 2 (cls) or 3 (last); llamasrv.native has a vector for each token."
        raise RequestError(f"pooling_type={pooling_type} is not supported. {advice}", "pooling_type")
    given = asking(options)
    if unused := [name for name in given if name not in _EMBEDDER_OPTIONS]:
        raise RequestError(f"{unused[0]} is not supported with embedding=True: leave it out.", unused[0])
    return Embedder(model, pooling=_POOLING[pooling_type], **given)
