import pytest


@pytest.fixture(params=["attention", "moe", "window", "wide", "recurrent", "lfm2", "qwen35"])
def path(request, tiny):
    return tiny(request.param)
