"""With several keys, and no other option, one learns nothing of another's prompts and cannot clear them."""

import httpx
import pytest

from tests.support.servers import hosting
from tests.support.tiny_runs import words

SECRET = words(1, 150)


@pytest.fixture
def server(tiny, request):
    options = {"n_ctx": 1024, "n_parallel": 4, "n_threads": 1, **getattr(request, "param", {})}
    with (
        hosting(model=str(tiny()), api_key="alice,bob", **options) as registry,
        httpx.Client(base_url=registry.url) as http,
    ):
        yield lambda key, path, **body: http.post(path, json=body, headers={"x-api-key": key})


def cached(server, key, prompt, **fields):
    usage = server(key, "/v1/completions", prompt=prompt, max_tokens=1, **fields).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_tell_nothing_of_another_key(server):
    cached(server, "alice", SECRET)
    for salt in ({}, {"cache_salt": "0"}, {"cache_salt": "0\x1f"}, {"cache_salt": "x" * 1024}):
        assert cached(server, "bob", SECRET, **salt) == 0
    assert cached(server, "alice", SECRET) == len(SECRET) - 1


@pytest.mark.parametrize("server", [{"isolate_keys": False}], indirect=True)
def test_keys_may_be_told_to_share(server):
    cached(server, "alice", SECRET)
    assert cached(server, "bob", SECRET) == len(SECRET) - 1


def test_a_key_neither_traces_nor_unloads_under_another(server):
    assert server("bob", "/extras/trace/start").status_code == 403
    cached(server, "bob", SECRET)
    assert server("bob", "/models/unload").status_code == 200
    cached(server, "alice", SECRET)
    assert server("bob", "/models/unload").status_code == 403
    assert cached(server, "alice", SECRET) == len(SECRET) - 1


@pytest.mark.parametrize("server", [{"cache_ram": 0}, {"cache_ram": 1}], indirect=True, ids=str)
@pytest.mark.parametrize("fields", [{}, {"seed": 1}], ids=str)
@pytest.mark.parametrize("length", [10, 400])
@pytest.mark.slow
def test_no_flood_and_no_seed_empties_another_keys_cache(server, fields, length):
    cached(server, "alice", SECRET)
    for seed in range(2, 30):
        cached(server, "bob", words(seed, length), cache_salt=str(seed), **fields)
    assert cached(server, "alice", SECRET) == len(SECRET) - 1
