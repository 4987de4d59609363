import os
import signal
from functools import cache

import pytest
from hypothesis import settings
from openai import OpenAI
from source import llama_cpp_source

from llamasrv import LLM, native
from llamasrv.models import resolve, stores
from llamasrv.native.kernels import build, selection
from tests.support.browser import browser, page  # noqa: F401
from tests.support.servers import serving
from tests.support.tiny_models import write_tiny_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MODEL_FIXTURES = {"model_path", "embedder", "reranker", "rerank_url"}

# A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests use no package index but the one that pip is set up with.
os.environ.setdefault("LLAMASRV_TORCH_INDEX", "")

# A server that a test starts must not find the prompts of an earlier run.
os.environ["LLAMASRV_CACHE_DISK"] = "0"

# Nor may a test find the developer's own models.
stores.USUAL_FOLDERS.clear()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_path():
    return resolve(f"{SMALL_MODEL}:Q8_0")


@pytest.fixture(scope="session")
def model(model_path):
    with native.Model(model_path) as model:
        yield model


@pytest.fixture
def our_kernels(monkeypatch):
    """Our kernels run in the models that the test loads, even on a machine that measures ggml's as faster."""
    if not build.runnable_builds():
        pytest.skip("this machine cannot run them")
    monkeypatch.setattr(selection, "MIN_SPEEDUP", 0)


@pytest.fixture(scope="session")
def upstream():
    """The pinned llama.cpp source, for its real chat templates and vocabulary-only GGUFs."""
    return llama_cpp_source()


@pytest.fixture(scope="session")
def llm(model_path):
    with LLM(model_path, n_ctx=2048) as llm:
        yield llm


@pytest.fixture(scope="session")
def url(llm):
    """The address of a server in this process, in front of `llm`."""
    with serving(llm) as url:
        yield url


@pytest.fixture
def client(url):
    with OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function that returns the path of a model with random weights, by its kind of memory."""
    folder = tmp_path_factory.mktemp("tiny")
    return cache(lambda kind="attention", seed=0: write_tiny_model(folder / f"{kind}-{seed}.gguf", kind, seed))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if REAL_MODEL_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker("tiny")
