import pytest

from tests.rpc.workers import two_workers
from tests.support.baseline import baseline  # noqa: F401


@pytest.fixture
def build(baseline):  # noqa: F811
    return {"LLAMASRV_LIB_PATH": str(baseline)}


@pytest.fixture
def workers(baseline):  # noqa: F811
    with two_workers(baseline) as started:
        yield started
