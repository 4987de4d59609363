import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv.errors import ModelError
from llamasrv.models import cache_dir, files, resolve
from tests.models.checkpoints import GGUF, safetensors_bytes, save

pytestmark = pytest.mark.usefixtures("cache")


def test_a_file_resolves_to_itself_and_nothing_is_created(tmp_path, cache, monkeypatch):
    path = save(tmp_path, {"a:b ü.GGUF": GGUF}) / "a:b ü.GGUF"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve(path) == resolve("a:b ü.GGUF") == resolve("~/a:b ü.GGUF") == path
    assert cache_dir() == cache
    assert not cache.exists()


def test_local_and_cached_names_import_nothing_heavy(tmp_path, cache):
    save(tmp_path, {"m.gguf": GGUF, "cache/models/v1/hub/org/repo/repo-Q8_0.gguf": GGUF})
    program = (
        "import sys, llamasrv.models as m; m.resolve('m.gguf'); m.resolve('org/repo');"
        "print({'huggingface_hub', 'gguf', 'safetensors', 'rich', 'filelock'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"GGUF\x03\0", "is truncated"),
        (b"GGUF\x01" + bytes(40), "version 1"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (safetensors_bytes({}), "give its folder"),
        (b"PK\x03\x04", "not a GGUF"),
    ],
)
def test_the_error_identifies_a_file_that_is_not_gguf(tmp_path, content, cause):
    with pytest.raises(ModelError, match=cause):
        resolve(save(tmp_path, {"m.gguf": content}) / "m.gguf")


@pytest.mark.parametrize("name", ["models/m.gguf", "./a/b", "/a/b", "a/b/c", "m", "~nobody-here/m", Path("org/repo")])
def test_a_mistyped_path_is_not_blamed_on_the_hub(name):
    with pytest.raises(ModelError, match="no model file or folder at"):
        resolve(name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (" ", "name is empty"),
        ("https://example.org/m.gguf", "is a URL"),
        ("m.gguf:Q4_0", "is a file"),
        ("empty", "holds no model"),
        ("x" * 5000, "Cannot read|no model file"),
        ("a\0b", "no model file"),
    ],
    ids=range(6),
)
def test_other_bad_names(tmp_path, name, cause):
    save(tmp_path, {"m.gguf": GGUF, "empty/README.md": b""})
    with pytest.raises(ModelError, match=cause):
        resolve(name)


def test_any_shard_gives_the_first_and_missing_ones_are_named(tmp_path):
    names = [f"m-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    save(tmp_path, dict.fromkeys(names, GGUF))
    assert {resolve(name) for name in [*names, "."]} == {tmp_path / names[0]}
    (tmp_path / names[0]).unlink()
    for name in (names[2], "."):
        with pytest.raises(ModelError, match=names[0]):
            resolve(name)


LISTING = [
    "m-BF16.gguf",
    "m.fp16.gguf",
    "m_q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-IQ2_XXS-imatrix.gguf",
    "m-q5_k_m.gguf",
    "m-q5_k_m-00001-of-00002.gguf",
    "m-q5_k_m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q4_K_M.gguf",
    "imatrix.gguf",
    "._m-Q4_K_M.gguf",
]


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":F16", "m.fp16.gguf"),
        (":bf16", "m-BF16.gguf"),
        (":Q4_0", "m_q4_0.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":IQ2_XXS", "m-IQ2_XXS-imatrix.gguf"),
        (":Q5_K_M", "m-q5_k_m.gguf"),
        (":Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        (":m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
        (":*4_4.gguf", "m-Q4_0_4_4.gguf"),
    ],
)
def test_choosing_in_a_folder(tmp_path, choice, file):
    folder = save(tmp_path / "many", dict.fromkeys(LISTING, GGUF))
    assert resolve(f"{folder}{choice}") == folder / file


def test_a_choice_that_fits_none_or_several_lists_them(tmp_path):
    save(tmp_path / "two", dict.fromkeys(["a-Q8_0.gguf", "b-Q8_0.gguf", "b-Q4_K_S.gguf"], GGUF))
    with pytest.raises(ModelError, match=r"no Q4_K\. It has Q4_K_S, Q8_0"):
        resolve("two:Q4_K")
    with pytest.raises(ModelError, match=r"several models: a-Q8_0\.gguf, b-Q8_0\.gguf"):
        resolve("two:Q8_0")


@given(st.sets(st.sampled_from(LISTING), min_size=1))
def test_every_listed_model_can_be_chosen_by_its_name(listing):
    models = files.models_among(listing)
    assert not any("mmproj" in name or "00002-of" in name for name in models)
    for name in models:
        assert files.choose(models, name.upper(), "source") == name


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("a-Q4_0 a-Q8_0 mmproj-Q8_0 mmproj-F16", "mmproj-F16"),
        ("llava-7b-Q4_0 mmproj-model-f16", "mmproj-model-f16"),
        ("text-Q4_0 vision-Q4_0 mmproj-vision-F16", None),
        ("one-Q4_0 two-Q4_0 mmproj-F16", None),
        ("one-Q4_0 two-Q4_0 mmproj-two-F16 one.mmproj-Q8_0", "one.mmproj-Q8_0"),
        ("qwen-8b-Q4_0 qwen-8b-vl-Q4_0 mmproj-qwen-8b-vl-F16", None),
        ("one-tuned-Q4_0 two-Q4_0 mmproj-one-F16", "mmproj-one-F16"),
        ("Q8_0/a-Q8_0 a-Q4_0 mmproj-F16", "mmproj-F16"),
        ("x/m-Q4_0 y/m-Q4_0 y/mmproj-F16", None),
    ],
)
def test_a_projector_belongs_to_its_own_model(listing, expected):
    names = [f"{name}.gguf" for name in listing.split()]
    assert files.projector_of(names[0], names) == (expected and f"{expected}.gguf")
