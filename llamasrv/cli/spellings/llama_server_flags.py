"""What each flag of llama-server means here. A test holds this table to the pinned llama.cpp's `common/arg.cpp`.

A key has a flag's spellings, and then a word for each value that it takes. Flags with commas between them share a rule.
A flag is refused if going on without it would change answers, access or what is stored. Other flags start the server.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple


class Same(NamedTuple):
    """The flag is one of llamasrv's options."""

    option: str
    special: Mapping[str, str | None] = {}
    """Its values that are written otherwise here. None is the default."""


class Unneeded(NamedTuple):
    reason: str


class Refused(NamedTuple):
    reason: str


Effect = dict[str, str] | Unneeded | Refused
Rule = Same | Effect | Callable[[str], Effect]


def _by_value(effects: Mapping[str, Effect], otherwise: Effect) -> Callable[[str], Effect]:
    return lambda value: effects.get(value.lower(), otherwise)


def _only(neutral: str, reason: str) -> Callable[[str], Effect]:
    """Return the rule of a flag that is refused, except with the values at which it does nothing."""
    return _by_value(dict.fromkeys(neutral.split(), Unneeded("That is how it works anyway.")), Refused(reason))


def _variables(**variables: bool) -> Effect:
    return {"chat_template_kwargs": json.dumps(variables)}


def _rope_scale(factor: str) -> Effect:
    return {"rope_freq_scale": str(1 / float(factor))}


def _key_file(path: str) -> Effect:
    lines = map(str.strip, Path(path).expanduser().read_text("utf-8-sig").splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys or any("," in key for key in keys):
        return Refused("The file must have a key on each line, with no comma in it.")
    return {"api_key": ",".join(keys)}


_THREADS = Unneeded("One set of threads follows the cores that are free. To pin it, use taskset or numactl.")
_DRAFTS = Unneeded("Drafts are on, and their length follows what is measured. --draft names other drafters.")
_MEMORY = Unneeded("Memory is fitted to the machine, as `llamasrv show MODEL` prints.")
_PREFIXES = Unneeded("Prompts are cached in the KV cache, in RAM and on disk, without being asked.")
_ALWAYS = Unneeded("That is always on.")
_NEVER = Unneeded("That is never on.")
_PER_REQUEST = Refused("It cannot be a default. Send it with each request.")
_NO_SAMPLER = "There is no such sampler."
_MODELS_OWN = {"0": None, "0.0": None, "-1": None, "-1.0": None}
_REASONING: dict[str, Effect] = {
    **dict.fromkeys(("on", "enabled", "true", "1"), _variables(enable_thinking=True)),
    **{value: {"reasoning_effort": "none"} for value in ("off", "disabled", "false", "0")},
    **dict.fromkeys(("auto", "-1"), _ALWAYS),
}
_LOAD_MODES: dict[str, Effect] = {
    "auto": {},
    "mmap": {"mmap": "true"},
    "mlock": {"mmap": "false", "mlock": "true"},
    "mmap+mlock": {"mmap": "true", "mlock": "true"},
    **{mode: {"mmap": "false"} for mode in ("none", "dio")},
}
_LOG_LEVELS: dict[str, Effect] = {
    number: {"log_level": level} for number, level in zip("0123", ("error", "error", "warning", "info"), strict=True)
}
_SAME_NAME = (
    "top-k top-p min-p xtc-probability xtc-threshold repeat-last-n repeat-penalty presence-penalty frequency-penalty "
    "dry-multiplier dry-base dry-allowed-length dry-penalty-last-n mirostat pooling rope-scaling rpc override-kv lora "
    "host port api-key chat-template-kwargs models-dir moe-cache-cpu-share"
)

TABLE: dict[str, Rule] = {
    **{f"--{name} V": Same(name.replace("-", "_")) for name in _SAME_NAME.split()},
    # The model.
    "-m --model V, -hf -hfr --hf-repo V": Same("model"),
    "-hff --hf-file V": lambda file: {"hf_file": file},
    "-a --alias V": Same("alias"),
    "-mm --mmproj V": Same("mmproj"),
    "--no-mmproj --no-mmproj-auto": {"mmproj": "none"},
    "--lora-scaled V": lambda given: Refused("Only one can be on.") if "," in given else {"default_lora": given},
    "--lora-init-without-apply": Unneeded("A request chooses an adapter by its name."),
    "--embedding --embeddings": Unneeded("An embedding model is recognized. For any other, give --pooling."),
    "--rerank --reranking": {"pooling": "rank"},
    "--embd-normalize V": _only("2", "Vectors have unit length, unless a request to /embedding says otherwise."),
    "-mu --model-url V, -mmu --mmproj-url V, -dr --docker-repo V": Refused(
        "Give a URL of the Hugging Face Hub to -m or --mmproj, or else download the file."
    ),
    "-hft --hf-token V": Refused("Set HF_TOKEN."),
    "--offline": Refused("Set HF_HUB_OFFLINE=1."),
    "--ple --shard V": Refused("Put all shards in one folder."),
    "--control-vector V, --control-vector-scaled V, --control-vector-layer-range V V": Refused(
        "Control vectors are not supported."
    ),
    "--embd-gemma-default, --fim-qwen-1.5b-default, --fim-qwen-3b-default, --fim-qwen-7b-default, --fim-qwen-7b-spec, "
    "--fim-qwen-14b-spec, --fim-qwen-30b-default, --gpt-oss-20b-default, --gpt-oss-120b-default, "
    "--vision-gemma-4b-default, --vision-gemma-12b-default": Refused("Name the model, as in -hf org/repo."),
    "--models-max V": Same("max_loaded", {"0": "1024"}),
    "--sleep-idle-seconds V": Same("idle_timeout", {"-1": "0"}),
    "--models-preset V, --no-models-autoload": Refused("Name the models, with their settings, in a --config file."),
    # The context.
    "-c --ctx-size V": Same("n_ctx", {"0": None}),
    "--kv-unified-per-slot V": Same("max_model_len"),
    "-np --parallel V": Same("n_parallel", {"-1": None}),
    "-ub --ubatch-size V": Same("n_batch"),
    "-b --batch-size V": Unneeded("There is one batch size, which -ub sets."),
    "-fa --flash-attn V": Same("flash_attn", {"auto": None}),
    "-ctk --cache-type-k V": Same("type_k"),
    "-ctv --cache-type-v V": Same("type_v"),
    "-cram --cache-ram V": Same("cache_ram", {"-1": None}),
    "--cache-prompt, --cache-reuse V, --cache-idle-slots, --no-cache-idle-slots, --slot-save-path V, --swa-full, "
    "-sps --slot-prompt-similarity V, -ctxcp --ctx-checkpoints --swa-checkpoints V, "
    "-cms --checkpoint-min-step V": _PREFIXES,
    "-kvu --kv-unified, -no-kvu --no-kv-unified, -dt --defrag-thold V, -nocb --no-cont-batching": Unneeded(
        "All requests share one KV cache and one batch."
    ),
    "--context-shift, --no-context-shift, --keep V": Unneeded("A reply ends when the context is full."),
    "--rope-scale V": _rope_scale,
    **{f"--rope-freq-{name} V": Same(f"rope_freq_{name}", _MODELS_OWN) for name in ("base", "scale")},
    "--yarn-orig-ctx V": Same("yarn_orig_ctx", _MODELS_OWN),
    **{
        f"--yarn-{name} V": Same(f"yarn_{name.replace('-', '_')}", {"-1": None, "-1.0": None})
        for name in ("ext-factor", "attn-factor", "beta-slow", "beta-fast")
    },
    # Threads, memory and devices.
    "-t --threads V": Same("n_threads", {"-1": None, "0": None}),
    "-tb --threads-batch V, --threads-http V, -C --cpu-mask V, -Cr --cpu-range V, --cpu-strict V, --prio V, --poll V, "
    "-Cb --cpu-mask-batch V, -Crb --cpu-range-batch V, --cpu-strict-batch V, --prio-batch V, --poll-batch V, "
    "--numa V": _THREADS,
    "-ngl --gpu-layers V": Same("n_gpu_layers", {"auto": None, "all": "-1", "-1": None}),
    "--n-gpu-layers V": Same("n_gpu_layers", {"auto": None, "all": "-1"}),
    "-dev --device V": Same("device"),
    "-sm --split-mode V": Same("split_mode"),
    "-ts --tensor-split V": Same("tensor_split"),
    "-mg --main-gpu V": Same("main_gpu"),
    "-ot --override-tensor V": Same("override_tensor"),
    "-ncmoe --n-cpu-moe V": Same("n_cpu_moe"),
    "-cmoe --cpu-moe": {"n_cpu_moe": "-1"},
    "--moe-cache-mib V": Same("moe_cache_size"),
    "-ncffn --n-cpu-ffn V": _only("0", "Name those tensors with -ot."),
    "-lm --load-mode V": _by_value(_LOAD_MODES, Refused(f"It takes {', '.join(_LOAD_MODES)}.")),
    "--no-mmap, -dio --direct-io": {"mmap": "false"},
    "--repack": Same("repack"),
    "-nr --no-repack": {"repack": "false"},
    "-fit --fit V, -fitt --fit-target V, -fitc --fit-ctx V, -lzm --lazy-mode V, --no-host, --models-memory-margin V, "
    "-nkvo --no-kv-offload, --no-op-offload, --no-mmproj-offload, -mmdev --mmproj-device V, "
    "--mtmd-batch-max-tokens V": _MEMORY,
    # Drafts.
    "--spec-draft-model -md --model-draft V, --spec-draft-hf -hfd -hfrd --hf-repo-draft V": Same("draft"),
    "--spec-type V": _by_value({"none": {"draft": "none"}}, _DRAFTS),
    "--spec-default, --draft-n --draft-max V, --draft-min --draft-n-min V, --spec-draft-n-max V, --spec-draft-n-min V, "
    "--spec-draft-n-ubatch V, --spec-draft-p-split --draft-p-split V, --spec-draft-p-min --draft-p-min V, "
    "--spec-draft-backend-sampling, --no-spec-draft-backend-sampling, --spec-draft-sampling V, -cd --ctx-size-draft V, "
    "-lcs --lookup-cache-static V, -lcd --lookup-cache-dynamic V, --spec-ngram-size-n V, --spec-ngram-size-m V, "
    "--spec-ngram-min-hits V, --spec-ngram-mod-n-min V, --spec-ngram-mod-n-max V, --spec-ngram-mod-n-match V": _DRAFTS,
    **{
        f"--spec-ngram-{kind}-{setting} V": _DRAFTS
        for kind in ("simple", "map-k", "map-k4v")
        for setting in ("size-n", "size-m", "min-hits")
    },
    "--spec-draft-threads -td --threads-draft V, --spec-draft-threads-batch -tbd --threads-batch-draft V, "
    "--spec-draft-cpu-mask -Cd --cpu-mask-draft V, --spec-draft-cpu-range -Crd --cpu-range-draft V, "
    "--spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft V": _THREADS,
    **{
        f"--spec-draft-{setting} --{setting}-draft V": _THREADS
        for setting in ("cpu-strict", "prio", "poll", "cpu-strict-batch", "prio-batch", "poll-batch")
    },
    "--spec-draft-type-k -ctkd --cache-type-k-draft V, --spec-draft-type-v -ctvd --cache-type-v-draft V, "
    "--spec-draft-override-tensor -otd --override-tensor-draft V, --spec-draft-cpu-moe -cmoed --cpu-moe-draft, "
    "--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft V, "
    "--spec-draft-device -devd --device-draft V, "
    "--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft V": _MEMORY,
    "--spec-synth-len V, --spec-synth-rates V": Refused("Drafts are always verified."),
    # Sampling.
    "-n --predict --n-predict V": Same("max_tokens", {"-1": None, "-2": None}),
    "-s --seed V": Same("seed"),
    "-r --reverse-prompt V": Same("stop"),
    "--temp --temperature V": Same("temperature"),
    "--top-nsigma --top-n-sigma V": Same("top_n_sigma"),
    "--typical --typical-p V": Same("typical_p"),
    "--mirostat-lr V": Same("mirostat_eta"),
    "--mirostat-ent V": Same("mirostat_tau"),
    "--dry-sequence-breaker V": Refused("Give them all as a JSON list, to --dry-sequence-breakers."),
    "--samplers V, --sampler-seq --sampling-seq V": _only(
        "edskypmxt penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",
        "Samplers run in llama.cpp's default order.",
    ),
    "--dynatemp-range V": _only("0 0.0", _NO_SAMPLER),
    "--adaptive-target V": _only("-1 -1.0", _NO_SAMPLER),
    "--dynatemp-exp V, --adaptive-decay V": Unneeded(_NO_SAMPLER),
    "--ignore-eos, -l --logit-bias V, --grammar V, --grammar-file V, -j --json-schema V, -jf --json-schema-file V, "
    "--no-cache-prompt": _PER_REQUEST,
    # Chat.
    "--chat-template V, --chat-template-file V": Same("chat_template"),
    "--jinja, --no-jinja": Unneeded("The model's own Jinja template is always used."),
    "-rea --reasoning V": _by_value(_REASONING, Refused("It takes on, off or auto.")),
    "--reasoning-effort V": Same("reasoning_effort", {"default": None}),
    "--reasoning-budget V": Same("reasoning_budget", {"-1": None}),
    "--reasoning-preserve": _variables(preserve_reasoning=True),
    "--no-reasoning-preserve": _variables(preserve_reasoning=False),
    "--reasoning-format V": _only(
        "auto deepseek", "Reasoning always comes apart from the answer, in reasoning_content."
    ),
    "--reasoning-budget-message V": Refused("At its budget, reasoning ends with no message."),
    "--prefill-assistant": Refused("Send continue_final_message with the request."),
    "--skip-chat-parsing, -sp --special": Refused(
        "Replies are always parsed. For a model's raw text, use /completion."
    ),
    "--spm-infill": Refused("The prefix always comes first."),
    "--image-min-tokens V, --image-max-tokens V": _only("-1", "An image takes the tokens that its projector says."),
    "--video-fps V, --video-timestamp-interval V, --video-ffmpeg-dir V, --tts-lang V, --tts-voice V": Refused(
        "There is no video or speech."
    ),
    # The server.
    "--api-key-file V": _key_file,
    "--api-prefix V": Same("root_path"),
    "--ssl-key-file V": Same("ssl_keyfile"),
    "--ssl-cert-file V": Same("ssl_certfile"),
    "--cors-origins V": Same("cors_origins", {"localhost": None}),
    "--cors-methods V, --cors-headers V, --cors-credentials": Refused("Only --cors-origins can be chosen."),
    "-to --timeout V": Same("client_timeout"),
    "--sse-ping-interval V": Same("ping_interval", {"-1": "0"}),
    "--reuse-port": Refused("Each server needs a port of its own."),
    "--media-path V, --media-allow-private-urls": Refused("Send images as data, or list their hosts in --image-hosts."),
    "--path V, --ui-config --webui-config V, --ui-config-file --webui-config-file V": Refused(
        "The chat page is llamasrv's own, and has its settings in the page."
    ),
    "--no-ui --no-webui": Unneeded("The chat page stays. It can do only what the API lets any client do."),
    "--slots, --props, --tags V": Unneeded("There is no /slots, and /props can only be read. /metrics has the load."),
    "--tools V, --tools-runtime V, --allow-unauthenticated-tools, --mcp-servers-config V, --mcp-servers-json V, "
    "-ag --agent, --ui-mcp-proxy --webui-mcp-proxy, --ui-mcp-proxy-allow-private-urls, --connect, "
    "--connect-code V": Refused("This server runs no tools, and opens no proxy or tunnel."),
    "--metrics, -cb --cont-batching, --ui --webui, --mmproj-auto, --mmproj-offload, -kvo --kv-offload, --op-offload, "
    "--models-autoload, --warmup, --perf": _ALWAYS,
    "--no-slots, -no-ag --no-agent, --no-ui-mcp-proxy --no-webui-mcp-proxy, --no-cors-credentials, "
    "--no-skip-chat-parsing, --no-prefill-assistant, --no-escape": _NEVER,
    "--no-warmup, --no-perf, -e --escape, --check-tensors, -bs --backend-sampling": Unneeded("It has no effect here."),
    # Logs, and what is no server.
    "-v --verbose --log-verbose": {"log_level": "debug"},
    "-lv --verbosity --log-verbosity V": _by_value(_LOG_LEVELS, {"log_level": "debug"}),
    "--log-disable": {"log_level": "error"},
    "--log-jsonl": {"log_format": "json"},
    "--no-log-jsonl": {"log_format": "text"},
    "--log-colors V, --log-prefix, --no-log-prefix, --log-timestamps, --no-log-timestamps": Unneeded(
        "The log's form is fixed."
    ),
    "--log-file V": Refused("Redirect standard error."),
    "--log-prompts-dir V": Refused("Prompts are never logged."),
    "--usage, --completion-bash, --version": Refused("See `llamasrv --help`."),
    "-cl --cache-list": Refused("Run `llamasrv list`."),
    "--list-devices": Refused("Run `llamasrv doctor`."),
}


class Flag(NamedTuple):
    n_values: int
    rule: Rule


FLAGS = {
    spelling: Flag(flag.split().count("V"), rule)
    for key, rule in TABLE.items()
    for flag in key.split(", ")
    for spelling in flag.split()
    if spelling != "V"
}
"""The table, by spelling."""
