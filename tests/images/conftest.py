from functools import cache

import pytest

from llamasrv import LLM
from tests.support.tiny_models import write_tiny_projector


@pytest.fixture(scope="session")
def projector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projectors")
    return cache(lambda kind="idefics3": str(write_tiny_projector(folder / f"mmproj-{kind}.gguf", kind)))


@pytest.fixture(scope="session")
def vision_llm(tiny, projector):
    with LLM(tiny("tiles"), mmproj=projector(), n_ctx=2048, n_threads=1) as llm:
        yield llm
