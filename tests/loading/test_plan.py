"""The plan, as a table: models with the shapes of real ones, on machines that are only described."""

import json
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.errors import ModelError, RequestError
from llamasrv.loading import files
from llamasrv.loading.memory import GIB, GPU_MARGIN, MIB, WORKING_BYTES
from llamasrv.models.downloaded import Downloaded
from llamasrv.native.devices import machine
from tests.support import sparse_models, tiny_heads
from tests.support.plans import card, context_size, planned, used

# The context that SmolLM2-135M was trained for.
TRAINED = 8192
SHAPES = {
    "8B": sparse_models.llama,
    "mixture": sparse_models.mixture,
    "27B": sparse_models.qwen35_27b,
    "lazy": sparse_models.with_lazy_table,
    "small": lambda path: sparse_models.llama(path, 16, 1024, 4096),
    "embedder": lambda path: sparse_models.llama(path, 8, 1024, 4096, own={"pooling_type": 1}),
}


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return cache(lambda name: SHAPES[name](folder / f"{name}.gguf"))


@pytest.fixture(autouse=True)
def downloaded(monkeypatch):
    monkeypatch.setattr(files, "downloaded_models", lambda: found)
    found = []
    return found


@pytest.mark.parametrize(
    ("name", "gpus", "given", "expected"),
    [
        ("8B", [], {}, {"n_gpu_layers": 0, "n_ctx": 131072, "cache_ram": 4096, "fits": "RAM"}),
        ("8B", [], {"ram": 8}, {"n_ctx": 15872, "cache_ram": 1024}),
        ("8B", [], {"ram": 4.2}, {"n_ctx": 2048, "fits": "no"}),
        ("8B", [], {"ram": 16, "share": 1 / 2}, {"n_ctx": 15872, "cache_ram": 1024}),
        ("8B", [], {"ram": 16, "share": 1 / 4}, {"n_ctx": 8192, "cache_ram": 512}),
        ("8B", [card(0.9)], {}, {"n_gpu_layers": 0, "fits": "RAM"}),
        ("8B", [card(4)], {}, {"n_gpu_layers": 21, "n_ctx": 5120, "fits": "GPU and RAM"}),
        ("8B", [card(4)], {"type_k": "q4_0", "type_v": "q4_0"}, {"n_gpu_layers": 23}),
        ("8B", [card(4), card(4, number=1)], {}, {"n_gpu_layers": -1, "fits": "GPU"}),
        ("8B", [card(8)], {}, {"n_gpu_layers": -1, "n_ctx": 25344, "n_batch": 512, "fits": "GPU"}),
        # The compute buffer grows by 1 GiB, and the margin does not grow at all.
        ("8B", [card(8)], {"n_batch": 4096}, {"n_gpu_layers": -1, "n_ctx": 17664}),
        ("8B", [card(79)], {}, {"n_ctx": 435712, "max_model_len": 131072, "n_batch": 2048, "n_parallel": 64}),
        # The GPU's 12 GiB are part of the 14, so the cache gets half of what the weights leave of those.
        ("8B", [card(12, "MTL")], {"ram": 14}, {"n_gpu_layers": -1, "n_ctx": 40192, "n_batch": 512}),
        ("8B", [card(12, "Vulkan", is_integrated=True)], {"speedup": 1.1}, {"n_gpu_layers": -1}),
        ("8B", [card(12, "Vulkan", is_integrated=True)], {"speedup": 0.9}, {"n_gpu_layers": 0, "fits": "RAM"}),
        ("8B", [card(12, "Vulkan", is_integrated=True)], {"speedup": 0.9, "n_gpu_layers": -1}, {"fits": "GPU"}),
        ("8B", [card(12, "Vulkan", is_integrated=True)], {"speedup": 0.9, "device": "Vulkan0"}, {"fits": "GPU"}),
        ("mixture", [card(12)], {}, {"n_gpu_layers": -1, "n_cpu_moe": 23, "n_ctx": 17920, "n_batch": 4096}),
        ("mixture", [card(8)], {"projector": 1}, {"n_gpu_layers": -1, "n_cpu_moe": 42, "n_ctx": 17920}),
        ("mixture", [card(12)], {"projector": 1}, {"n_gpu_layers": -1, "n_cpu_moe": 29, "n_ctx": 16896}),
        ("mixture", [card(16)], {"projector": 1}, {"n_gpu_layers": -1, "n_cpu_moe": 17, "n_ctx": 18944}),
        ("mixture", [card(12)], {"n_batch": 512}, {"n_cpu_moe": 21, "n_batch": 512, "mmap": False}),
        ("mixture", [card(12)], {"ram": 12}, {"n_batch": 4096, "mmap": None}),
        ("mixture", [card(12)], {"mmap": True}, {"n_batch": 4096, "mmap": True}),
        ("mixture", [card(12)], {"moe_cache_size": 2048}, {"n_cpu_moe": 29}),
        ("mixture", [card(12)], {"n_cpu_moe": 21}, {"n_batch": 1024, "mmap": False}),
        ("mixture", [card(12)], {"override_tensor": "exps=CPU"}, {"n_batch": 4096, "fits": "GPU and RAM"}),
        ("mixture", [card(12, "MTL")], {}, {"n_batch": 512, "mmap": None}),
        ("mixture", [card(12)], {"n_cpu_moe": 0}, {"n_gpu_layers": 32, "n_cpu_moe": 0}),
        ("mixture", [card(12)], {"n_gpu_layers": 2}, {"n_gpu_layers": 2, "n_cpu_moe": 0}),
        ("mixture", [card(2)], {}, {"n_cpu_moe": -1, "fits": "GPU and RAM"}),
        ("mixture", [card(24)], {}, {"n_gpu_layers": -1, "n_cpu_moe": 0, "mmap": None, "fits": "GPU"}),
        ("27B", [card(23)], {}, {"n_parallel": 2, "max_rollback": 3, "draft": "ngram,recycle,mtp"}),
        ("27B", [card(17)], {}, {"n_gpu_layers": -1, "n_parallel": 1, "max_rollback": 3}),
        ("27B", [card(79)], {}, {"n_parallel": 8, "max_rollback": 7}),
        ("27B", [card(23)], {"draft": "none"}, {"n_parallel": 8, "max_rollback": 0}),
        ("27B", [card(23)], {"n_parallel": 8}, {"n_parallel": 8, "max_rollback": 0}),
        ("27B", [card(23)], {"n_parallel": 1}, {"n_parallel": 1, "max_rollback": 7}),
        ("27B", [card(23)], {"max_rollback": 1}, {"n_parallel": 4, "max_rollback": 1}),
        ("lazy", [], {"ram": 4, "n_batch": 32}, {"fits": "RAM"}),
    ],
)
def test_the_plan(shape, name, gpus, given, expected):
    chosen = planned(shape(name), *gpus, **given)
    found = {**chosen.options, "fits": chosen.fits}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("gpu", "given", "expected"),
    [
        (card(70), {}, (64 * TRAINED, TRAINED, 64, 2048)),
        (card(70), {"n_parallel": 2}, (2 * TRAINED, TRAINED, 2, 2048)),
        (card(70), {"max_model_len": 1000}, (64_000, 1000, 64, 2048)),
        (card(70), {"n_ctx": 30_000, "n_batch": 256}, (30_000, None, 64, 256)),
        (card(70), {"flash_attn": False}, (TRAINED, None, 64, 2048)),
        (card(70), {"n_gpu_layers": 20}, (TRAINED, None, 32, 512)),
        (card(70, "Vulkan"), {}, (TRAINED, None, 64, 2048)),
        (card(70, "MTL"), {}, (TRAINED, None, 32, 512)),
        (card(70, is_integrated=True), {}, (TRAINED, None, 32, 512)),
        (card(4), {}, (TRAINED, None, 32, 512)),
    ],
)
def test_slots_batch_and_cache_follow_the_device(model_path, gpu, given, expected):
    options = planned(model_path, gpu, ram=128, **given).options
    assert tuple(options[name] for name in ("n_ctx", "max_model_len", "n_parallel", "n_batch")) == expected


@settings(max_examples=60)
@given(
    name=st.sampled_from(["8B", "mixture", "27B"]),
    sizes=st.lists(st.floats(0.5, 80), min_size=1, max_size=2),
    projector=st.sampled_from([0, 1]),
    n_batch=st.sampled_from([None, 4096]),
)
def test_every_device_keeps_its_margin_and_a_useful_context(shape, name, sizes, projector, n_batch):
    gpus = [card(size, number=number) for number, size in enumerate(sizes)]
    chosen = planned(shape(name), *gpus, projector=projector, n_batch=n_batch)
    assert all(used(chosen, gpu.device) <= max(0, gpu.free_bytes - GPU_MARGIN) + 100 for gpu in gpus)
    assert chosen.max_model_len >= 4096


def test_a_grown_cache_leaves_a_quarter_of_the_memory_free(shape):
    chosen = planned(shape("8B"), card(79))
    weights = used(chosen, "CUDA0", "weights")
    context = used(chosen, "CUDA0") - weights - used(chosen, "CUDA0", "BF16")
    assert context == pytest.approx(0.75 * (79 * GIB - weights) - GPU_MARGIN, rel=0.002)


# The 8B's matrices have this many weights, with the output's and without the embeddings.
COPIED_WEIGHTS = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336) + 32768 * 4096


@pytest.mark.parametrize(
    ("name", "gpus", "given", "mib"),
    [
        ("8B", [card(79)], {}, 2 * COPIED_WEIGHTS / MIB),
        ("8B", [card(24), card(24, number=1)], {"n_ctx": 8192}, 2 * COPIED_WEIGHTS / MIB),
        ("8B", [card(79)], {"bf16_copies": 1000}, 1000),
        ("8B", [card(79)], {"bf16_copies": 0}, 0),
        ("8B", [card(79), card(79, number=1)], {"split_mode": "tensor"}, 0),
        ("8B", [card(8)], {}, 0),
        ("8B", [card(79)], {"n_gpu_layers": 20}, 0),
        ("8B", [card(79, "MTL")], {"ram": 128}, 0),
        ("8B", [], {}, 0),
        # Only its attention, its routers and its output are copied.
        ("mixture", [card(79)], {}, 2 * (48 * (2 * 2048 + 2 * 512 + 128) + 32768) * 2048 / MIB),
    ],
)
def test_bf16_copies_take_only_what_the_context_leaves(shape, name, gpus, given, mib):
    chosen, without = planned(shape(name), *gpus, **given), planned(shape(name), *gpus, **given | {"bf16_copies": 0})
    # A context is fitted in steps of 256 tokens, which are 32 MiB.
    assert chosen.options["bf16_copies"] == pytest.approx(mib, abs=1 if mib else 33)
    assert chosen.layout == without.layout
    assert chosen.need.gpu - without.need.gpu == pytest.approx(sum(chosen.copy_bytes.values()))


def test_bf16_copies_fill_a_card_up_to_the_margin_unless_other_models_share_it(shape):
    assert used(planned(shape("8B"), card(12), n_ctx=8192), "CUDA0") == pytest.approx(12 * GIB - GPU_MARGIN)
    assert not planned(shape("8B"), card(79), n_ctx=8192, share=1 / 2).copy_bytes
    with pytest.raises(RequestError, match="bf16_copies has no effect"):
        planned(shape("8B"), card(4), bf16_copies=100)


def test_mtp_layers_have_their_weights_and_a_context(shape):
    plain, drafted = (planned(shape("27B"), card(79), n_ctx=65536, draft=draft) for draft in ("ngram", "auto"))
    assert used(drafted, "CUDA0", "weights") - used(plain, "CUDA0", "weights") == pytest.approx(228 * MIB, rel=0.01)
    # One layer of attention takes 4 KiB for each token, and the rest is a compute buffer.
    assert used(drafted, "CUDA0", "mtp") > 65536 * 4096 + 100 * MIB > used(plain, "CUDA0", "mtp") == 0


@pytest.mark.parametrize("gpu", [card(12, "MTL"), card(12, "Vulkan", is_integrated=True)])
def test_unified_memory_is_counted_once(shape, gpu):
    chosen = planned(shape("8B"), gpu, ram=14)
    assert chosen.need == pytest.approx((used(chosen, "RAM") + used(chosen, gpu.device), 0))
    with pytest.raises(ModelError, match=r"take 15\.5 GiB, but only 14\.0 GiB"):
        planned(shape("mixture"), gpu, ram=14)


def test_a_table_that_stays_on_disk_takes_no_ram(shape):
    chosen = planned(shape("lazy"), ram=4, n_batch=32)
    assert (used(chosen, "disk"), used(chosen, "RAM", "weights") // MIB) == (9 * GIB, 226)


@pytest.mark.parametrize(
    ("files", "available"),
    [
        (
            {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 600\nactive_file 100\ninactive_file 200"},
            400,
        ),
        (
            {
                "memory.limit_in_bytes": 1000,
                "memory.usage_in_bytes": 900,
                "memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
            150,
        ),
    ],
)
def test_other_processes_in_our_cgroup_count_and_cached_files_do_not(tmp_path, monkeypatch, files, available):
    for name, content in {"own": "0::/", **files}.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.available_memory() == available


@pytest.mark.parametrize(
    ("candidates", "gpus", "ram", "paired"),
    [
        (["embedder", "small"], [], 64, "small"),
        (["embedder"], [], 64, None),
        (["small"], [], 5, None),
        (["small"], [card(24)], 64, "small"),
        (["small"], [card(5.6)], 64, None),
    ],
)
def test_a_paired_drafter_generates_and_gets_only_spare_memory(shape, downloaded, candidates, gpus, ram, paired):
    downloaded += [Downloaded("a/b", name, shape(name), shape(name).stat().st_size) for name in candidates]
    chosen = planned(shape("8B"), *gpus, ram=ram)
    assert chosen.options["draft"] == "ngram,recycle" + (f",a/b:{paired}" if paired else "")
    # Its 16 layers take 64 KiB for each of 8,192 tokens.
    assert (used(chosen, "CUDA0" if gpus else "RAM", "a/b") > 512 * MIB + shape("small").stat().st_size) == bool(paired)


@pytest.mark.parametrize("head", tiny_heads.HEADS)
def test_a_head_is_planned_beside_its_target_and_shown_alone(tmp_path, head):
    target, drafter, _ = tiny_heads.write_with_head(tmp_path, head)
    chosen = planned(target, card(8), draft=str(drafter or "mtp"))
    assert used(chosen, "CUDA0", ": context") > 0
    if drafter and head.startswith("mtp"):
        shown = subprocess.run([sys.executable, "-m", "llamasrv", "show", drafter, "--json"], capture_output=True)
        assert "is a draft head" in json.loads(shown.stdout)["problem"]


@pytest.mark.parametrize("kind", ["dream", "encoder-decoder"])
def test_kinds_without_a_usual_cache_are_planned(tiny, kind):
    assert planned(tiny(kind), card(8)).layout.n_gpu_layers == -1


def test_a_recurrent_model_keeps_its_whole_context_in_little_memory(tiny):
    assert planned(tiny("recurrent"), ram=2 / 1024, n_ctx=2**26, n_parallel=4).layout.n_ctx == 2**26
    with pytest.raises(ModelError, match="needs"):
        planned(tiny("recurrent"), ram=2 / 1024, n_ctx=512, n_parallel=256)


@pytest.mark.parametrize(
    ("kind", "states", "expected"),
    [("qwen35", 2000, (32, 31)), ("qwen35", 130, (16, 7)), ("qwen35", 17, (4, 3)), ("recurrent", 17, (16, 0))],
)
def test_states_take_an_eighth_of_the_ram(tiny, kind, states, expected):
    ram = 8 * states * context_size(tiny(kind), max_rollback=1).state_per_sequence / GIB
    assert planned(tiny(kind), ram=ram).layout[4:6] == expected


def test_a_plan_cannot_be_changed_and_says_why(shape):
    chosen = planned(shape("8B"), card(8), n_parallel=2)
    with pytest.raises(TypeError):
        chosen.options["n_ctx"] = 1
    reasons = {row["name"]: row["reason"] for row in chosen.document()["options"]}
    assert (reasons["n_gpu_layers"], reasons["n_ctx"], reasons["n_parallel"]) == (
        "all fit",
        "as much as fits",
        "as given",
    )
    assert used(chosen, "RAM", "working") == WORKING_BYTES
