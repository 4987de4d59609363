"""A replacement for llama-cpp-python's `Llama`."""

from __future__ import annotations

import copy
import logging
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, overload

import numpy as np

from llamasrv import Embedder, native
from llamasrv.api.output.openai_format import Json, envelope
from llamasrv.compat import caches, calls
from llamasrv.compat.backend import Backend
from llamasrv.compat.settings import (
    IGNORED_IN_PYTHON,
    UNSUPPORTED_IN_PYTHON,
    UnsupportedOptions,
    drop_unset,
    drop_unsupported,
    load_options,
    validate_as,
)
from llamasrv.compat.state import LlamaState, saved_tokens
from llamasrv.errors import RequestError
from llamasrv.models import resolve
from llamasrv.native.devices import machine
from llamasrv.native.sampling.options import RANDOM_SEEDS
from llamasrv.native.weights import ModelOptions

logger = logging.getLogger("llamasrv.compat")

# llama-cpp-python's defaults, where they differ from ours.
COMPLETION_TOKENS = 16
CHAT_TEMPERATURE = 0.2

# LangChain passes these when its user has not set them, so they are dropped. A batch of 8 makes prompts several times
# slower, and these RoPE values are those of Llama 2 alone.
_LANGCHAIN_DEFAULTS = (("n_batch", 8), ("rope_freq_base", 10_000), ("rope_freq_scale", 1))
_ADAPTER = "lora_path"
_POOLING: dict[int, Any] = {-1: None, 1: "mean", 2: "cls", 3: "last", 4: "rank"}
_EMBEDDER_OPTIONS = ("n_ctx", "n_batch", "n_threads", *ModelOptions.__annotations__)
_HUB_CACHE = "Files go to the Hub's cache: set HF_HOME to move it."
_UNSUPPORTED_DOWNLOAD_OPTIONS: UnsupportedOptions = {
    "local_dir": (None, _HUB_CACHE),
    "cache_dir": (None, _HUB_CACHE),
    "local_dir_use_symlinks": ("auto", _HUB_CACHE),
}
_MISSING_ATTRIBUTES = {
    **dict.fromkeys(
        ("eval", "sample", "generate", "scores", "eval_logits", "eval_tokens", "input_ids", "n_tokens", "ctx", "model"),
        "Write your own loop with llamasrv.native.",
    ),
    "create_chat_completion_openai_v1": "Use create_chat_completion, or the openai package with `llamasrv serve`.",
}


class ContextParams(NamedTuple):
    """The fields of llama.cpp's structure that callers read. Those that do not apply to the model are 0."""

    n_ctx: int
    n_batch: int
    n_ubatch: int
    n_threads: int
    n_threads_batch: int
    embeddings: bool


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
        self._arguments = {
            "model_path": self.model_path,
            "embedding": embedding,
            "pooling_type": pooling_type,
            "vocab_only": vocab_only,
            "last_n_tokens_size": last_n_tokens_size,
            "lora_path": lora_path,
            "lora_scale": lora_scale,
            **settings,
        }
        # LangChain always passes these two, which llama-cpp-python dropped long ago.
        self._is_for_langchain = "n_parts" in settings and "f16_kv" in settings
        if self._is_for_langchain:
            settings = {name: value for name, value in settings.items() if (name, value) not in _LANGCHAIN_DEFAULTS}
        settings = {name: value for name, value in settings.items() if name not in IGNORED_IN_PYTHON}
        if caches.is_named(settings.get("draft_model"), caches.LlamaPromptLookupDecoding):
            del settings["draft_model"]
        self._call_defaults = {"repeat_last_n": last_n_tokens_size, "lora": _ADAPTER if lora_path else None}
        options = load_options(settings, UNSUPPORTED_IN_PYTHON)
        if lora_path:
            if embedding or "lora" in options:
                raise RequestError("lora_path is not supported beside embedding=True or lora.", "lora_path")
            options["lora"] = {_ADAPTER: f"{os.fspath(lora_path)}:{validate_as('lora_scale', float, lora_scale)}"}
        self._backend: Backend | Embedder | None = None
        with ExitStack() as resources:
            if not vocab_only:
                self._backend = (
                    _embedder(model_path, pooling_type, options) if embedding else Backend(model_path, **options)
                )
                resources.callback(self._backend.close)
            if isinstance(self._backend, Backend):
                self._model = self._backend.model
            else:
                path = self._backend.path if self._backend else resolve(model_path)
                self._model = resources.enter_context(_vocabulary(path, options))
            self._resources = resources.pop_all()
        self.metadata = self._model.metadata
        self.context_params = _context_params(self._backend, options)

    def __getstate__(self) -> Json:
        """Return the arguments that load the model again, which is all that llama-cpp-python pickles."""
        return {**self._arguments, "seed": self._seed}

    def __setstate__(self, arguments: Json) -> None:
        Llama.__init__(self, **arguments)

    def set_cache(self, cache: object) -> None:
        """Prefixes are always cached in RAM. For a `LlamaDiskCache` the model loads again, with `cache_disk` set."""
        mib = caches.disk_mib(cache)
        if mib and isinstance(self._backend, Backend) and self._backend.options["cache_disk"] != mib:
            arguments = {**self.__getstate__(), "cache_disk": mib}
            self.close()
            self.__setstate__(arguments)

    @classmethod
    def from_pretrained(
        cls, repo_id: str, filename: str | None = None, additional_files: Sequence[str] = (), **settings: Any
    ) -> Self:
        """Load a model from the Hub. `filename` may be a pattern; all shards are fetched without `additional_files`."""
        return cls(
            f"{repo_id}:{filename}" if filename else repo_id,
            **drop_unsupported(settings, _UNSUPPORTED_DOWNLOAD_OPTIONS),
        )

    @overload
    def create_completion(
        self, prompt: str | Sequence[int], *, stream: Literal[False] = False, **arguments: Any
    ) -> Json: ...
    @overload
    def create_completion(self, prompt: str | Sequence[int], *, stream: bool, **arguments: Any) -> Iterator[Json]: ...
    def create_completion(
        self, prompt: str | Sequence[int], *, stream: bool = False, **arguments: Any
    ) -> Json | Iterator[Json]:
        """Complete `prompt`. Return an OpenAI-style dictionary or, with `stream`, an iterator of chunks."""
        base = envelope("cmpl", "text_completion", arguments.pop("model", None) or self.model_path)
        llm = self._llm()
        callbacks = llm.callbacks(arguments.pop("logits_processor", None), arguments.pop("stopping_criteria", None))
        options = self._options({"max_tokens": COMPLETION_TOKENS, **arguments})
        reply = llm.start_completion(prompt, options, callbacks)
        offset = len(prompt) if isinstance(prompt, str) and not options.get("echo") else 0
        if stream:
            return calls.completion_chunks(base, reply, callbacks, offset)
        return calls.completion(base, calls.wait(reply, callbacks), offset)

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
        """Answer `messages`. Return an OpenAI-style dictionary or, with `stream`, an iterator of chunks."""
        kind = "chat.completion.chunk" if stream else "chat.completion"
        base = envelope("chatcmpl", kind, arguments.pop("model", None) or self.model_path)
        n_top = arguments.pop("top_logprobs", None) or 0
        arguments["logprobs"] = n_top if arguments.get("logprobs") else None
        llm = self._llm()
        callbacks = llm.callbacks(arguments.pop("logits_processor", None))
        reply = llm.start_chat(messages, self._options({"temperature": CHAT_TEMPERATURE, **arguments}), callbacks)
        if stream:
            return calls.chat_chunks(base, reply, callbacks)
        return calls.chat_completion(base, calls.wait(reply, callbacks))

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        """Embed `input`, and return an OpenAI-style dictionary."""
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
        """Return the embedding of each input. One that exceeds the context length is an error unless `truncate`."""
        if not isinstance(self._backend, Embedder):
            raise RequestError("Create this Llama with embedding=True to embed with it.", "embedding")
        texts = [input] if isinstance(input, str) else input
        truncated = None
        # LangChain relies on llama-cpp-python's default, and its users have no way to pass `truncate`.
        if truncate or self._is_for_langchain:
            whole, n_ctx = [self._model.vocab.encode(text) for text in texts], self._backend.n_ctx
            truncated = [tokens[:n_ctx] for tokens in whole]
            if not truncate and truncated != whole:
                logger.warning("Only the first %d tokens of a text are embedded. Split it, or raise n_ctx.", n_ctx)
        counts: list[int] = []
        rows = self._backend.embed(truncated or texts, normalize=normalize, on_usage=counts.append).tolist()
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
        """Return the bytes of `tokens`. They do not depend on position, so `prev_tokens` is ignored."""
        vocab = self._model.vocab
        ids = vocab.check(tokens)
        data = b"".join(vocab.piece(token, special=special) for token in ids)
        return data.removeprefix(b" ") if ids[:1] == [vocab.bos] else data

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(self)

    def save_state(self) -> LlamaState:
        """Return the tokens of the latest call, and the state of the seeds."""
        tokens = self._llm().computed_tokens()
        text = self._model.vocab.decode(tokens, special=True)
        return LlamaState(np.array(tokens, np.intc), len(tokens), self._seed, copy.copy(self._seeds), text)

    def load_state(self, state: LlamaState) -> None:
        """Restore the seeds, and put the state's tokens in the prefix cache, computing those that are not there."""
        llm = self._llm()
        tokens, callbacks = saved_tokens(state, self._model.vocab), llm.callbacks()
        if tokens:
            # A seeded call reuses only what a seeded call computed. With no token to sample, nothing would be computed.
            options = calls.call_options({**self._call_defaults, "max_tokens": 1, "seed": state.seed})
            calls.wait(llm.start_completion(tokens, options, callbacks), callbacks)
        else:
            llm.forget()
        self.set_seed(state.seed)
        self._seeds: random.Random | None = copy.copy(getattr(state, "seeds", None)) or self._seeds

    def set_seed(self, seed: int | None) -> None:
        """Seed the generator that supplies a seed to each later call that has none of its own."""
        self._seed = seed
        self._seeds = None if seed is None or seed in RANDOM_SEEDS else random.Random(seed)

    def reset(self) -> None:
        """Forget the tokens that `save_state` would save. No reply depends on an earlier call."""
        if isinstance(self._backend, Backend):
            self._backend.forget()

    def n_ctx(self) -> int:
        return self._backend.n_ctx if self._backend else 0

    def n_embd(self) -> int:
        return self._backend.n_embd if isinstance(self._backend, Embedder) else int(self._model.n_embd)

    def n_vocab(self) -> int:
        return self._model.vocab.size

    def token_bos(self) -> int:
        return native.raw.LLAMA_TOKEN_NULL if (token := self._model.vocab.bos) is None else token

    def token_eos(self) -> int:
        return native.raw.LLAMA_TOKEN_NULL if (token := self._model.vocab.eos) is None else token

    def close(self) -> None:
        self._resources.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            advice = _MISSING_ATTRIBUTES.get(name, "See docs/getting-started/migrating.md.")
            raise AttributeError(f"Llama.{name} is not supported. {advice}")

    def _llm(self) -> Backend:
        if not isinstance(self._backend, Backend):
            raise RequestError("A Llama made with embedding or vocab_only cannot generate. Create another without.")
        return self._backend

    def _options(self, arguments: Json) -> Json:
        if arguments.get("seed") is None and self._seeds:
            arguments["seed"] = self._seeds.getrandbits(31)
        return calls.call_options({**self._call_defaults, **arguments})


class LlamaTokenizer:
    """A `Llama`'s tokenizer. Unlike `Llama.tokenize`, it parses special tokens by default."""

    def __init__(self, llama: Llama) -> None:
        self._llama = llama

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._llama.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        return self._llama.detokenize(tokens, prev_tokens, special)

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text.encode(errors="ignore"), add_bos, special)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


def _vocabulary(path: Path, options: Json) -> native.Model:
    """Load a model's tokenizer and metadata, without its weights."""
    return native.Model(path, vocab_only=True, override_kv=options.get("override_kv", {}))


def _embedder(model: str | os.PathLike[str], pooling_type: int, options: Json) -> Embedder:
    if pooling_type not in _POOLING:
        advice = "Use 1 (mean), 2 (cls) or 3 (last); llamasrv.native has a vector for each token."
        raise RequestError(f"pooling_type={pooling_type} is not supported. {advice}", "pooling_type")
    given = drop_unset(options)
    if unused := [name for name in given if name not in _EMBEDDER_OPTIONS]:
        raise RequestError(f"{unused[0]} is not supported with embedding=True: leave it out.", unused[0])
    path = resolve(model)
    if "n_ctx" in given:
        # llama-cpp-python takes a context longer than the model can use, and LangChain asks for 512 with any.
        with _vocabulary(path, options) as header:
            trained = header.metadata.get(f"{header.architecture}.context_length", given["n_ctx"])
        given["n_ctx"] = min(given["n_ctx"], int(trained))
    return Embedder(path, pooling=_POOLING[pooling_type], **given)


def _context_params(backend: Backend | Embedder | None, options: Json) -> ContextParams:
    if backend is None:
        return ContextParams(0, 0, 0, 0, 0, embeddings=False)
    n_batch = backend.n_ctx
    if isinstance(backend, Backend):
        n_batch = min(n_batch, backend.options["n_batch"] or n_batch)
    n_threads = options.get("n_threads") or machine.default_threads()
    return ContextParams(backend.n_ctx, n_batch, n_batch, n_threads, n_threads, isinstance(backend, Embedder))
