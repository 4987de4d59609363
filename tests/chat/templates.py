"""The chat templates in llama.cpp's source, each on a vocabulary made of its own tags."""

import re

from source import llama_cpp_source

from llamasrv import native
from llamasrv.chat import ChatFormat, PromptOptions
from tests.chat.conftest import write_vocab

# These are for speech or translation, and take no conversation.
_NOT_FOR_CHAT = re.compile("-tts|-ASR|translategemma")
PATHS = {
    path.stem: path
    for path in sorted(llama_cpp_source().glob("models/templates/*.jinja"))
    if not _NOT_FOR_CHAT.search(path.name)
}
# As Granite's vocabulary has `<documents>`, any vocabulary may have a tag that is named like a variable or a field.
_FIELD_TAGS = [f"<{name}>" for name in ("documents", "tools", "title", "text", "content", "function", "tool_calls")]


class Bundled:
    """One template. Its vocabulary is written into `folder`."""

    def __init__(self, name, folder):
        self.source = PATHS[name].read_text(encoding="utf-8")
        tags = dict.fromkeys(["<s>", "</s>", *re.findall(r"<[|｜][^<>\s'\"]+>", self.source), *_FIELD_TAGS])
        self.model = native.Model(write_vocab(folder / "vocab.gguf", list(tags)), vocab_only=True)
        self.chat = ChatFormat(self.model.vocab, self.source)

    def prompt(self, messages, **options):
        return self.model.vocab.decode(self.chat.prepare(messages, PromptOptions(**options)).tokens, special=True)
