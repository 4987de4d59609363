"""Tiny Llama checkpoints with random weights, and a reference forward pass in NumPy."""

import json

import numpy as np

GGUF = b"GGUF" + (3).to_bytes(4, "little") + bytes(16)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}


def byte_tokenizer():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    letters = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    added = ["<s>", "<stop>", "<halt>", "<note>"]
    return {
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate([*letters, "ab"])}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 257 + i, "content": text, "special": i < 3} for i, text in enumerate(added)],
        "pre_tokenizer": BYTE_LEVEL,
    }


def random_weights(config, seed=0):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (vocab, width)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if "proj" in name and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    random = np.random.default_rng(seed)
    # Multiples of 1/128 below 2 are exact in every stored type.
    return {
        name: (np.round(random.normal("norm" in name, 0.15, shape) * 128) / 128).astype(np.float32)
        for name, shape in shapes.items()
    }


def safetensors_bytes(weights, dtype="F32"):
    header, data = {}, b""
    for name, values in weights.items():
        stored = {"F32": values, "F16": values.astype("<f2"), "BF16": (values.view("<u4") >> 16).astype("<u2")}[dtype]
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def checkpoint(dtype="F32", shards=1, seed=0, **settings):
    """The files of a checkpoint, by name. JSON files are still objects, for tests to change."""
    config = CONFIG | settings
    weights = random_weights(config, seed)
    files = {
        "config.json": config,
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "<stop>"}, "chat_template": "Hi"},
    }
    if shards == 1:
        return files | {"model.safetensors": safetensors_bytes(weights, dtype)}
    places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    for shard in set(places.values()):
        files[shard] = safetensors_bytes({name: weights[name] for name in weights if places[name] == shard}, dtype)
    return files | {"model.safetensors.index.json": {"weight_map": places}}


def as_bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def frequencies(config):
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    size = config["head_dim"]
    plain = rope.get("rope_theta", config.get("rope_theta", 10000)) ** -(np.arange(0, size, 2) / size)
    if rope.get("rope_type") != "llama3":
        return plain / rope.get("factor", 1)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((rope["original_max_position_embeddings"] * plain / (2 * np.pi) - low) / (high - low), 0, 1)
    return kept * plain + (1 - kept) * plain / rope["factor"]


def last_logits(config, tokens):
    weights, count = random_weights(config), len(tokens)
    angles = np.tile(np.outer(np.arange(count), frequencies(config)), 2)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x):
        x = x.reshape(count, -1, config["head_dim"]).swapaxes(0, 1)
        return np.repeat(x, config["num_attention_heads"] // len(x), axis=0)

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-second, first], axis=-1) * np.sin(angles)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(h, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(config["head_dim"])))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm")[-1], "lm_head" if "lm_head.weight" in weights else "model.embed_tokens")
