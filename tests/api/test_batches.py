import asyncio
from itertools import count, islice

import pytest

from llamasrv import LLM
from llamasrv.errors import ContextOverflowError, RequestError
from tests.support.servers import eventually

ITEMS = ["a", "z" * 999, [{"role": "nobody"}], "bb"]
OPTIONS = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def small(tiny):
    with LLM(tiny(), n_ctx=512, n_parallel=2) as llm:
        yield llm


@pytest.fixture(params=["sync", "async"])
def batch(request, small):
    return small.batch if request.param == "sync" else lambda *a, **k: asyncio.run(small.aio.batch(*a, **k))


def test_an_error_names_its_item_or_takes_its_place(small, batch):
    with pytest.raises(ContextOverflowError, match=r"^conversations\[1\]: .*return_exceptions=True"):
        batch(ITEMS, **OPTIONS)
    first, long, bad, last = batch(iter(ITEMS), return_exceptions=True, **OPTIONS)
    assert (type(long), type(bad)) == (ContextOverflowError, RequestError)
    assert [first.tokens, last.tokens] == [small.chat(text, **OPTIONS).tokens for text in ("a", "bb")]
    assert batch([]) == []
    with pytest.raises(RequestError, match=r"^temperature"):
        batch(ITEMS, return_exceptions=True, temperature=-1)


def test_results_come_as_they_end(small):
    # The first is limited by max_tokens, and the second much sooner by the context.
    items, options = ["a", "b" * (510 - len(small.prompt_tokens("")))], OPTIONS | {"max_tokens": 300}
    with LLM(small.model.path, n_ctx=1024, max_model_len=512) as llm:
        assert [index for index, _ in llm.as_completed(items, **options)] == [1, 0]

        async def order():
            return [index async for index, _ in llm.aio.as_completed(items, **options)]

        assert asyncio.run(order()) == [1, 0]


def test_an_endless_input_is_read_as_needed_and_leaving_cancels_the_rest(small):
    numbers = count()
    finished = small.as_completed(map(str, numbers), **OPTIONS)
    assert len(dict(islice(finished, 20))) == 20
    finished.close()
    assert next(numbers) <= 20 + 4 * 2
    eventually(lambda: small.runtime.engine._stepper.is_idle)


@pytest.mark.parametrize(
    ("terminal", "progress", "is_shown"), [("1", True, True), ("1", False, False), ("0", True, False)]
)
def test_a_terminal_shows_progress(batch, monkeypatch, capsys, terminal, progress, is_shown):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    batch(["a", "b"], progress=progress, **OPTIONS)
    output = capsys.readouterr()
    assert ("Generating" in output.err, output.out) == (is_shown, "")
