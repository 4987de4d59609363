"""A server whose replies the test writes in advance. All else is real: the template, the cache and the parser."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from source import llama_cpp_source

from llamasrv import LLM, AsyncLLM, Gbnf
from llamasrv.chat import ChatFormat
from tests.conftest import SMALL_MODEL
from tests.server.forcing import literal
from tests.support.servers import serving
from tests.support.tiny_models import DENSE, INNER, WIDTH, finish


def write_model_for_long_prompts(path):
    """Write one random layer under a real vocabulary. With a token for each byte, an agent's prompt would be slow."""
    tokenizer = json.loads(Path(hf_hub_download(SMALL_MODEL, "tokenizer.json")).read_bytes())
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 2**16, "embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": 1}
    for key, value in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(len(ids))]
    )
    writer.add_eos_token_id(ids["<|im_end|>"])
    random = np.random.default_rng(0)
    shapes = {"token_embd": (len(ids), WIDTH), "output_norm": (WIDTH,)}
    for name, shape in (shapes | {f"blk.0.{name}": shape for name, shape in DENSE.items()}).items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype(np.float32))
    return finish(writer, path)


def tool_call(name, **arguments):
    """Return a call in the syntax of the template that `scripted_server` uses."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@contextmanager
def scripted_server(model_path, n_ctx=2048):
    """Serve the model with Qwen2.5's template. Yields an object with these attributes.

    - `url`
    - `replies`: a list that the test fills, from which each generation takes its text
    - `prompts`: the text of each generation's prompt
    - `usages()`: the token counts of each
    """
    template = (llama_cpp_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    prepare, stream, streams = ChatFormat.prepare, AsyncLLM.stream, []
    script = SimpleNamespace(replies=[], prompts=[], usages=lambda: [one.result.usage for one in streams])

    def prepare_with_reply(chat_format, *arguments, **options):
        prompt = prepare(chat_format, *arguments, **options)

        def next_reply():
            script.prompts.append(llm.model.vocab.decode(prompt.tokens, special=True))
            text = script.replies.pop(0) if script.replies else "The script has ended."
            constraint = chat_format.constrain(Gbnf(literal(text)))()
            # A reply that is forced from start to end needs no forward pass, so its prompt would not be cached.
            constraint.forced = list
            return constraint

        return replace(prompt, constraint=next_reply)

    def recorded_stream(*arguments, **options):
        streams.append(stream(*arguments, **options))
        return streams[-1]

    with (
        LLM(model_path, n_ctx=n_ctx, chat_template=template, n_threads=1) as llm,
        patch.object(ChatFormat, "prepare", prepare_with_reply),
        patch.object(AsyncLLM, "stream", recorded_stream),
        serving(llm) as script.url,
    ):
        yield script
