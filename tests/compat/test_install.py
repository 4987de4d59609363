"""`install` changes the whole process, so each test has its own."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow

START = "import sys, pytest, llamasrv, llamasrv.compat as compat\nfrom llamasrv.errors import *\nmodel = sys.argv[1]\n"


@pytest.fixture
def run(tiny):
    def run(code):
        command = [sys.executable, "-c", START + textwrap.dedent(code), tiny()]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]

    return run


def test_before_the_import(run):
    run("""
        import importlib.util
        compat.install()
        import llama_cpp
        compat.install()
        from llama_cpp.llama import Llama
        from llama_cpp.llama_grammar import LlamaGrammar
        assert (Llama, LlamaGrammar, sys.modules["llama_cpp"]) == (compat.Llama, compat.LlamaGrammar, llama_cpp)
        assert importlib.util.find_spec("llama_cpp") and llama_cpp.__version__
        llm = llama_cpp.Llama(model, n_threads=1, type_k=llama_cpp.GGML_TYPE_F32)
        assert llm("a", max_tokens=1)["usage"]["completion_tokens"] == 1
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
        llama_cpp.Llama(model, draft_model=LlamaPromptLookupDecoding()).set_cache(llama_cpp.LlamaCache())
        for line in ("from llama_cpp import llama_decode", "import llama_cpp.llama_chat_format"):
            with pytest.raises(ImportError, match="is not supported after llamasrv.compat.install"):
                exec(line)
    """)


def test_after_the_import(run):
    run("""
        from llamasrv.native import raw
        from llamasrv.native.runtime import logs
        raw.library.load()
        import llama_cpp
        from llama_cpp import Llama as Renamed, LlamaGrammar
        held = [Renamed]
        class Derived(Renamed): pass

        old = Renamed(model, vocab_only=True, verbose=False)
        with pytest.raises(LlamasrvError, match="already loaded a model"):
            compat.install()
        assert old.tokenize(b"a") and llama_cpp.Llama is held[0]
        del old

        compat.install()
        assert (Renamed, llama_cpp.Llama, LlamaGrammar) == (compat.Llama, compat.Llama, compat.LlamaGrammar)
        assert type(held[0](model_path=model, vocab_only=True)) is compat.Llama
        with pytest.raises(LlamasrvError, match="Derived is derived from"):
            Derived(model)
        # llama.cpp's log, which the import took over, is ours again.
        with logs.captured_errors() as errors:
            raw.llama_model_load_from_file(b"missing.gguf", raw.llama_model_default_params())
        assert errors
    """)
