import pytest

from llamasrv.chat import ChatFormat


@pytest.fixture(scope="session")
def constrain(model):
    return ChatFormat(model.vocab, None).constrain
