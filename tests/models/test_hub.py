"""The real Hub client against a small Hub on the loopback interface."""

import hashlib
import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from llamasrv._disk_store import DiskStore, model_folder
from llamasrv.cli import main
from llamasrv.errors import ModelError
from llamasrv.models import resolve, updates
from llamasrv.models.convert import upstream as converter
from llamasrv.models.projectors import find_projector
from llamasrv.native.devices import machine
from tests.models.checkpoints import GGUF, as_bytes, checkpoint, save

QUANTIZED = {
    "README.md": b"",
    "m-Q4_K_M.gguf": GGUF + b"4",
    "mmproj-Q8_0.gguf": GGUF + b"p",
    "big/Q8_0/m-Q8_0-00001-of-00002.gguf": GGUF + b"1",
    "big/Q8_0/m-Q8_0-00002-of-00002.gguf": GGUF + b"2",
}


def sha1(data):
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


def commit_of(repository):
    return sha1(b"".join(name.encode() + as_bytes(content) for name, content in repository.items()))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        name, file = "/".join(parts[:2]), "/".join(parts[4:])
        if name not in hub.repositories:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            siblings = [
                {"rfilename": file, "size": len(as_bytes(content)), "blobId": sha1(as_bytes(content))}
                for file, content in hub.repositories[name].items()
            ]
            commit = commit_of(hub.repositories[name])
            self.reply(200, as_bytes({"id": name, "sha": commit, "siblings": siblings, "tags": hub.tags.get(name)}), {})
        elif name in hub.refusals:
            self.reply(403, b"", hub.refusals[name])
        else:
            body = as_bytes(hub.repositories[name][file])
            self.reply(200, body, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": parts[3]})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = {"org/m-GGUF": dict(QUANTIZED), "org/tiny": checkpoint("BF16", shards=2)}
        server.requests, server.refusals, server.tags = [], {}, {}
        # The client reads HF_ENDPOINT and its other variables once, when imported.
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_only_the_chosen_files_are_downloaded(hub, capsys):
    first = resolve("org/m-GGUF:q8_0")
    assert first.read_bytes() == GGUF + b"1"
    assert first.with_name("m-Q8_0-00002-of-00002.gguf").read_bytes() == GGUF + b"2"
    assert downloaded(hub) == {"m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"}
    assert resolve("org/m-GGUF") == first
    assert resolve("org/m-GGUF:Q4_K_M") == resolve("org/m-GGUF") != first
    output = capsys.readouterr()
    assert "Downloading org/m-GGUF/m-Q4_K_M.gguf" in output.err
    assert not output.out


@pytest.mark.parametrize("name", ["org/m-GGUF", "org/m-GGUF:Q8_0", "org/tiny", "org/tiny:f16"])
def test_a_cached_name_makes_no_request_and_a_deleted_one_comes_back(hub, name):
    path = resolve(name)
    content = path.read_bytes()
    hub.requests.clear()
    assert resolve(name) == path
    assert not hub.requests
    path.unlink()
    assert resolve(name).read_bytes() == content


def test_offline_uses_what_was_downloaded(hub, monkeypatch):
    path = resolve("org/m-GGUF")
    resolve("org/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve("org/m-GGUF:Q4_K_M") == path
    assert resolve("org/tiny:F32").name == "tiny-F32.gguf"
    for name in ("org/m-GGUF:Q8_0", "org/other"):
        with pytest.raises(ModelError, match=r"not cached.*HF_HUB_OFFLINE"):
            resolve(name)


def test_a_missing_quantization_lists_the_available_ones(hub):
    with pytest.raises(ModelError, match=r"no Q2_K\. It has Q4_K_M, Q8_0"):
        resolve("org/m-GGUF:Q2_K")


def test_unknown_gated_and_forbidden_repositories(hub):
    with pytest.raises(ModelError, match=r"neither a local path nor a Hub repository.*HF_TOKEN"):
        resolve("org/unknown")
    hub.refusals = {"org/tiny": {"X-Error-Code": "GatedRepo"}, "org/m-GGUF": {}}
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        resolve("org/tiny")
    with pytest.raises(ModelError, match="HTTP 403"):
        resolve("org/m-GGUF")


def test_a_typo_in_a_short_path_is_reported_as_one(hub, tmp_path):
    save(tmp_path, {"models/smol/m.gguf": GGUF})
    with pytest.raises(ModelError, match=r"^There is no model file or folder at .*smal"):
        resolve("models/smal")


def test_an_unwritable_download_folder_is_named(hub, tmp_path):
    (tmp_path / "downloads").write_text("a file is in the way")
    with pytest.raises(ModelError, match="Set HF_HOME"):
        resolve("org/m-GGUF")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("org/tiny", {"architectures": ["MPNetModel"]}, r"llama\.cpp cannot run org/tiny: .* MPNetModel"),
        ("org/tiny", {"quantization_config": {"quant_method": "awq"}}, "already quantized, with awq"),
        ("org/tiny", {"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type is 'dynamic'"),
        ("org/tiny", {"vocab_size": 100}, "vocab_size is 100"),
        ("org/tiny:Q9", {}, r"Q9.*Q4_K_M"),
    ],
)
def test_refusals_come_before_the_weights_are_downloaded(hub, monkeypatch, upstream, name, change, cause):
    monkeypatch.setattr(converter, "_source", lambda: upstream)
    hub.repositories["org/tiny"]["config.json"] |= change
    with pytest.raises(ModelError, match=cause):
        resolve(name)
    assert not any(file.endswith(".safetensors") for file in downloaded(hub))


def test_a_projector_comes_with_its_model_and_is_looked_for_once(hub):
    hub.repositories["org/blind-GGUF"] = {"m-Q4_K_M.gguf": GGUF + b"4"}
    hub.repositories["org/m-GGUF"] = QUANTIZED | {"m.mmproj-f16.gguf": GGUF + b"h"}

    def found(name, given=None):
        path = find_projector(name, resolve(name), given)
        return path and path.read_bytes()[-1:]

    cases = [("org/m-GGUF:Q8_0", None), ("org/blind-GGUF", None), ("org/tiny", None), ("org/m-GGUF", "None")]
    cases += [("org/blind-GGUF", "org/m-GGUF:q8_0")]
    assert [found(*case) for case in cases] == [b"h", None, None, None, b"p"]
    hub.requests.clear()
    assert [found(*case) for case in cases] == [b"h", None, None, None, b"p"]
    assert not hub.requests
    with pytest.raises(ModelError, match="no projector at org/blind-GGUF"):
        found("org/m-GGUF", "org/blind-GGUF")


@pytest.mark.parametrize(
    ("repository", "base_model", "name", "expected"),
    [
        ("org/tiny-GGUF", None, "org/tiny", "m-Q8_0-00001-of-00002.gguf"),
        ("org/tiny-GGUF", None, "org/tiny:q4_k_m", "m-Q4_K_M.gguf"),
        ("org/tiny-GGUF", None, "org/tiny:F16", "tiny-F16.gguf"),
        ("ggml-org/tiny-GGUF", "Org/Tiny", "org/tiny", "m-Q8_0-00001-of-00002.gguf"),
        ("ggml-org/tiny-GGUF", "other/tiny", "org/tiny", "tiny-Q8_0.gguf"),
        ("stranger/tiny-GGUF", "org/tiny", "org/tiny", "tiny-Q8_0.gguf"),
    ],
)
def test_a_gguf_of_the_publisher_or_of_ggml_org_is_preferred(hub, repository, base_model, name, expected):
    hub.repositories[repository], hub.tags[repository] = QUANTIZED, [f"base_model:quantized:{base_model}"]
    path, is_published = resolve(name), expected.startswith("m-")
    assert path.name == expected
    assert any(file.endswith(".safetensors") for file in downloaded(hub)) != is_published
    assert bool(find_projector(name, path, None)) == is_published
    hub.requests.clear()
    assert resolve(name) == path
    assert not hub.requests


def test_a_gated_checkpoint_has_an_open_gguf_and_a_refused_gguf_has_a_checkpoint(hub):
    hub.repositories["org/tiny-GGUF"] = QUANTIZED
    hub.refusals = {"org/tiny": {"X-Error-Code": "GatedRepo"}}
    assert resolve("org/tiny:Q4_K_M").name == "m-Q4_K_M.gguf"
    hub.refusals = {"org/tiny-GGUF": {}}
    assert resolve("org/tiny").name == "m-Q4_K_M.gguf"
    assert resolve("org/tiny:Q8_0").name == "tiny-Q8_0.gguf"


def listed(capsys):
    capsys.readouterr()
    assert main(["list", "--json"]) == 0
    return {model["name"]: model for model in json.loads(capsys.readouterr().out)}


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())


def test_list_show_and_rm_cover_both_caches(hub, tmp_path, capsys):
    assert listed(capsys) == {}
    for name in ("org/m-GGUF", "org/m-GGUF:Q8_0", "org/tiny", "org/tiny:F16"):
        assert main(["pull", name]) == 0
    models = listed(capsys)
    assert list(models) == ["org/m-GGUF:Q4_K_M", "org/m-GGUF:Q8_0", "org/tiny:F16", "org/tiny:Q8_0"]
    assert models["org/m-GGUF:Q8_0"]["bytes"] == 2 * len(GGUF + b"1")
    assert [model["origin"] for model in models.values()] == ["downloaded"] * 2 + ["converted"] * 2
    hub.requests.clear()
    assert main(["show", "ORG/tiny:f16", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["architecture"], shown["quantization"]) == ("llama", "F16")
    assert shown["context_that_fits"] == shown["trained_context"]

    (own := tmp_path / "own.gguf").write_bytes(GGUF)
    for names, cause in [("org/tiny", "several types"), ("org/tiny:F16 org/tinny", "Did you mean"), (own, "your own")]:
        assert main(["rm", *str(names).split()]) == 2
        assert cause in capsys.readouterr().err
    assert listed(capsys).keys() == models.keys()

    downloads = tmp_path / "downloads"
    assert main(["rm", "org/m-GGUF:Q8_0", "org/tiny:F16"]) == 0
    assert "Its checkpoint stays" in capsys.readouterr().out
    assert {file.name for file in downloads.rglob("*.gguf")} == {"m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"}
    assert main(["rm", "org/m-GGUF", "org/tiny", "--source"]) == 0
    assert listed(capsys) == {}
    assert not [*downloads.rglob("*.gguf"), *downloads.rglob("*.safetensors")]
    assert bytes_in(downloads / "models--org--m-GGUF" / "blobs") == 0
    assert not hub.requests
    assert resolve("org/m-GGUF").read_bytes() == GGUF + b"4"


def test_rm_keeps_a_blob_that_another_file_shares(hub):
    hub.repositories["org/same-GGUF"] = {"a-Q4_0.gguf": GGUF, "a-Q5_0.gguf": GGUF}
    _, kept = resolve("org/same-GGUF:Q4_0"), resolve("org/same-GGUF:Q5_0")
    assert main(["rm", "org/same-GGUF:Q4_0"]) == 0
    assert kept.read_bytes() == GGUF


def test_rm_deletes_a_models_prompts_on_disk_and_no_others(hub):
    folders = [model_folder(resolve(name)) for name in ("org/m-GGUF:Q8_0", "org/m-GGUF:Q4_K_M")]
    for folder in folders:
        assert DiskStore(folder, 1000).write(b"secret", b"cells")
    assert main(["rm", "org/m-GGUF:Q8_0"]) == 0
    assert [folder.exists() for folder in folders] == [False, True]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("org/m-GGUF:latest", b"4"),
        ("hf.co/org/m-GGUF:Q8_0", b"1"),
        ("https://huggingface.co/org/m-GGUF/", b"4"),
        ("https://huggingface.co/org/m-GGUF/tree/main", b"4"),
        ("https://huggingface.co/org/m-GGUF/tree/main/big/Q8_0", b"1"),
        ("https://huggingface.co/org/m-GGUF/blob/main/big/Q8_0/m-Q8_0-00002-of-00002.gguf", b"1"),
        ("https://huggingface.co/org/m-GGUF/resolve/main/m%2Bx-APEX.gguf?download=true", b"a"),
        ("https://huggingface.co/org/m-GGUF?show_file_info=m%2Bx-APEX.gguf", b"a"),
        ("hf://org/m-GGUF/m+x-APEX.gguf", b"a"),
        ("org/m-GGUF:apex", b"a"),
        ("org/m-GGUF:mtp", b"h"),
        ("org/m-GGUF:mtp-m-Q8_0.gguf", b"h"),
    ],
)
def test_a_name_works_as_it_is_pasted(hub, name, content):
    hub.repositories["org/m-GGUF"] |= {"m+x-APEX.gguf": GGUF + b"a", "mtp-m-Q8_0.gguf": GGUF + b"h"}
    assert resolve(name).read_bytes() == GGUF + content


def test_a_url_of_another_revision_is_refused(hub):
    with pytest.raises(ModelError, match="revision v2"):
        resolve("https://huggingface.co/org/m-GGUF/blob/v2/m-Q4_K_M.gguf")


@pytest.mark.parametrize(
    ("memory", "chosen", "fits"),
    [(9000, "UD-Q4_K_XL", True), (520, "IQ4_XS", True), (400, "UD-IQ2_M", True), (100, "UD-IQ2_M", False)],
)
def test_with_no_tag_the_best_that_fits_is_downloaded(hub, monkeypatch, capsys, memory, chosen, fits):
    sizes = {"BF16": 1600, "IQ4_XS": 400, "UD-Q4_K_XL": 450, "UD-IQ2_M": 250}
    hub.repositories["org/u-GGUF"] = {f"u-{kind}.gguf": GGUF.ljust(size) for kind, size in sizes.items()}
    monkeypatch.setattr(machine, "total_memory", lambda: memory)
    assert resolve("org/u-GGUF").name == f"u-{chosen}.gguf"
    assert ("will not fit" not in capsys.readouterr().err.partition("Downloading")[0]) == fits


def test_pull_follows_a_changed_repository_and_nothing_else_does(hub, tmp_path, monkeypatch):
    names = ("org/m-GGUF", "org/m-GGUF:Q4_K_M", "org/tiny")
    *_, converted = map(resolve, names)
    before = converted.stat().st_ino
    hub.repositories["org/m-GGUF"]["m-Q4_K_M.gguf"] = GGUF + b"new"
    hub.repositories["org/tiny"]["README.md"] = b"Only words have changed."
    assert resolve(names[0]).read_bytes() == GGUF + b"4"
    assert [main(["pull", name]) for name in (names[0], names[2])] == [0, 0]
    assert {resolve(name).read_bytes() for name in names[:2]} == {GGUF + b"new"}
    assert len(list((tmp_path / "downloads").rglob("m-Q4_K_M.gguf"))) == 1
    assert converted.stat().st_ino == before
    old = converted.read_bytes()
    hub.repositories["org/tiny"]["config.json"] |= {"rope_theta": 777.0}
    assert main(["pull", "org/tiny"]) == 0
    assert resolve("org/tiny").read_bytes() != old
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [main(["pull", name]) for name in names] == [0, 0, 0]


def test_pull_knows_a_head_or_a_small_sibling(hub):
    for name in ("org/Qwen3-30B-A3B-GGUF", "org/Qwen3-0.6B-GGUF", "org/Other-8B-GGUF"):
        hub.repositories[name] = QUANTIZED
    hub.repositories["org/m-GGUF"] |= {"eagle3-m-F16.gguf": GGUF, "eagle3-m-Q8_0.gguf": GGUF}
    offers = {
        "org/m-GGUF": "org/m-GGUF:eagle3-m-Q8_0.gguf",
        "org/Qwen3-30B-A3B-GGUF": "org/Qwen3-0.6B-GGUF",
        "org/Qwen3-0.6B-GGUF": None,
        "org/Other-8B-GGUF": None,
    }
    assert {name: updates.drafter_for(name, resolve(name)) for name in offers} == offers
    assert resolve(offers["org/m-GGUF"]).name == "eagle3-m-Q8_0.gguf"
    assert main(["rm", "org/m-GGUF:eagle3"]) == 0


@pytest.mark.parametrize(
    ("flags", "typed", "is_kept"), [([], None, 1), ([], "n", 1), ([], "y", 0), (["--yes"], None, 0)]
)
def test_rm_asks_about_another_programs_download(hub, monkeypatch, flags, typed, is_kept):
    hf_hub_download("org/m-GGUF", "m-Q4_K_M.gguf", revision=commit_of(QUANTIZED))
    path = resolve("org/m-GGUF:Q4_K_M")
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    sys.stdin.isatty = lambda: typed is not None
    assert (main(["rm", "org/m-GGUF", *flags]), path.exists()) == (2 * is_kept, is_kept)
