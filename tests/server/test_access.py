"""API keys, CORS, host checks and HTTPS."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.support.servers import server_process, serving

BODY = {"prompt": "Hi", "max_tokens": 1}
FOREIGN = {"origin": "https://elsewhere.example"}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, content-type"}


@pytest.fixture(scope="module")
def keyed(llm):
    with serving(llm, api_key="first,zweiter-schlüssel", root_path="llm/", cors_origins="https://App.example/") as url:
        yield url


def bearer(key):
    return {"authorization": f"Bearer {key}".encode()}


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_key_guards_every_route_but_health_and_the_page(keyed, prefix):
    with httpx.Client(base_url=keyed + prefix) as http:
        paths = http.get("/openapi.json", headers=bearer("first")).json()["paths"]
        routes = [(method, path) for path, operations in paths.items() for method in operations]
        assert len(routes) > 8
        for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json")]:
            assert http.request(method, path).status_code == (200 if path == "/health" else 401), path
        assert http.get("/").status_code == http.get("/static/page.js").status_code == 200
        assert http.post("/v1/completions", json=BODY, headers=bearer("first")).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (bearer("zweiter-schlüssel"), 200),
        ({"authorization": "bearer  first"}, 200),
        ({"x-api-key": "first"}, 200),
        ({"x-api-key": "first", **bearer("placeholder")}, 200),
        (bearer("firs"), 401),
        (bearer("FIRST"), 401),
        (bearer("first,zweiter-schlüssel"), 401),
        ({"authorization": "Bearer"}, 401),
        ({"authorization": "first"}, 401),
    ],
)
def test_the_ways_to_send_a_key(keyed, headers, status):
    response = httpx.get(f"{keyed}/v1/models", headers=headers)
    assert response.status_code == status
    assert status == 200 or response.json()["error"]["code"] == "invalid_api_key"


def test_a_browser_opens_the_api_docs_with_the_key_as_password_and_nothing_else(keyed):
    assert httpx.get(f"{keyed}/docs").headers["www-authenticate"].startswith("Basic")
    assert httpx.get(f"{keyed}/docs", auth=("me", "wrong")).status_code == 401
    assert httpx.get(f"{keyed}/docs", headers={"authorization": "Basic a"}).status_code == 401
    assert "swagger" in httpx.get(f"{keyed}/docs", auth=("me", "first")).text
    assert httpx.get(f"{keyed}/openapi.json", auth=("", "first")).json()["servers"] == [{"url": "/llm"}]
    assert httpx.post(f"{keyed}/v1/completions", json=BODY, auth=("me", "first")).status_code == 401


def test_an_allowed_origin_needs_no_key_for_its_preflight_and_can_read_errors(keyed):
    origin = {"origin": "https://app.example"}
    preflight = httpx.options(f"{keyed}/v1/completions", headers=origin | PREFLIGHT)
    refused = httpx.post(f"{keyed}/v1/completions", json=BODY, headers=origin)
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert {r.headers["access-control-allow-origin"] for r in (preflight, refused)} == {"https://app.example"}
    assert httpx.options(f"{keyed}/v1/completions", headers=FOREIGN | PREFLIGHT).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status", "advice"),
    [
        (FOREIGN, 403, "--cors-origins"),
        ({"origin": "null"}, 403, "--cors-origins"),
        ({"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"}, 403, "--cors-origins"),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403, "--allowed-hosts"),
        ({"host": "localhost.rebound.example"}, 403, "--allowed-hosts"),
        ({"host": "[oops"}, 403, "--allowed-hosts"),
        ({"content-type": "text/plain"}, 400, "application/json"),
        ({"host": "LocalHost:80", "origin": "http://localhost:80"}, 200, ""),
        ({"host": "[::1]:8000"}, 200, ""),
        ({"host": "host.docker.internal:8000"}, 200, ""),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, 200, ""),
    ],
)
def test_a_cross_origin_page_cannot_call_a_loopback_server(url, headers, status, advice):
    response = httpx.post(f"{url}/v1/completions", json=BODY, headers=headers)
    assert response.status_code == status
    assert advice in response.text
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"allowed_hosts": "a.example,LLM.example"}, 200),
        ({"allowed_hosts": "*"}, 200),
        ({"api_key": "k"}, 200),
        ({"host": "0.0.0.0"}, 403),
        ({"host": "0.0.0.0", "api_key": "k"}, 200),
        ({"host": "0.0.0.0", "allowed_hosts": "a.example"}, 403),
    ],
)
def test_other_host_names(llm, options, status):
    with serving(llm, **options) as url:
        assert httpx.get(f"{url}/health", headers={"host": "llm.example:443"}).status_code == status


def test_a_server_on_every_address_takes_the_names_of_a_private_network(llm):
    with serving(llm, host="0.0.0.0") as url:
        for name in ("localhost", "10.0.0.5:8000", "llamasrv:8000", "box.local", "llm.ai.svc.cluster.local"):
            assert httpx.get(f"{url}/v1/models", headers={"host": name}).status_code == 200


def test_a_model_name_is_only_a_name(url, model_path, monkeypatch):
    monkeypatch.setattr("llamasrv.loading.files.resolve", pytest.fail)
    for name in (str(model_path), "some/repository"):
        assert httpx.post(f"{url}/v1/completions", json=BODY | {"model": name}).json()["model"] == "test/model"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "chat_template": str(model_path)}
    assert httpx.post(f"{url}/v1/chat/completions", json=chat).json()["error"]["param"] == "chat_template"
    assert httpx.get(f"{url}/static/..%2Fpage.py").status_code == 404


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_https(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = "--model", tiny(), "--n-ctx", 256, "--ssl-certfile", certificate, "--ssl-keyfile", key
    with server_process(*flags) as server:
        trust = ssl.create_default_context(cafile=certificate)
        response = httpx.post(f"{server.url}/v1/completions", json=BODY | {"stream": True}, verify=trust, timeout=60)
    assert server.url.startswith("https://")
    assert response.text.endswith("data: [DONE]\n\n")
