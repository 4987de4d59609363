import pytest
from hypothesis import settings
from source import llama_cpp_source

from llamasrv import native
from llamasrv.models import resolve

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_path():
    return resolve(SMALL_MODEL)


@pytest.fixture(scope="session")
def model(model_path):
    with native.Model(model_path) as model:
        yield model


@pytest.fixture(scope="session")
def upstream():
    """The pinned llama.cpp source, for its real chat templates and vocabulary-only GGUFs."""
    return llama_cpp_source()
