"""What a server keeps on disk by default, across `kill -9`."""

import httpx
import pytest

from llamasrv import _disk_store
from tests.support.servers import eventually, server_process, serving

NOTES = " ".join(f"Locker {number} holds {number * 7} coins." for number in range(70))
QUESTION = "How many coins does locker 3 hold?"


def post(url, path, key, **body):
    return httpx.post(f"{url}/v1/{path}", json={"model": "any", **body}, headers={"x-api-key": key}, timeout=120)


def chat(url, key):
    messages = [{"role": "system", "content": NOTES}, {"role": "user", "content": QUESTION}]
    reply = post(url, "chat/completions", key, messages=messages, temperature=0, max_tokens=12).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["message"]["content"]


@pytest.mark.slow
def test_a_prompt_survives_for_its_own_key_wherever_that_is_in_the_list(model_path, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMASRV_CACHE_DISK")
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    with server_process(model_path, "--api-key", "ann,bob") as server:
        assert str(_disk_store.root()) in server.log()
        cached, answer = chat(server.url, "ann")
        eventually(
            lambda: sum(len(entry.path) > 0 for f in _disk_store.folders() for entry in _disk_store.entries(f)) >= 6
        )
        assert cached == 0
    with server_process(model_path, "--api-key", "bob,ann") as server:
        assert chat(server.url, "bob")[0] == 0
        cached, again = chat(server.url, "ann")
    assert (cached >= 640, again[:12]) == (True, answer[:12])


def test_stored_responses_survive_for_their_own_key_until_they_are_deleted(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(_disk_store, "cache_dir", lambda: tmp_path)
    with serving(llm, api_key="ann,bob", cache_disk=10) as url:
        first = post(url, "responses", "ann", input="Remember the word walrus.", max_output_tokens=8).json()
    assert b"walrus" not in b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    following = {"input": "Which word?", "max_output_tokens": 1, "store": False}
    by_id = following | {"previous_response_id": first["id"]}
    by_item = following | {
        "input": [{"type": "item_reference", "id": first["output"][0]["id"]}, {"role": "user", "content": "So?"}]
    }
    with serving(llm, api_key="bob,ann", cache_disk=10) as url:
        assert [post(url, "responses", "bob", **body).status_code for body in (by_id, by_item)] == [400, 400]
        assert post(url, "responses", "ann", **by_item).status_code == 200
        assert post(url, "responses", "ann", **by_id).json()["usage"]["input_tokens"] > first["usage"]["total_tokens"]
        assert httpx.delete(f"{url}/v1/responses/{first['id']}", headers={"x-api-key": "ann"}).json()["deleted"]
    assert [entry for folder in _disk_store.folders() for entry in _disk_store.entries(folder)] == []
