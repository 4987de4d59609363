"""Settings of BERT checkpoints. The vectors and scores of real ones are tested with `Embedder`."""

import pytest

from llamasrv.errors import ModelError
from llamasrv.models import resolve
from llamasrv.models.convert.bert import Bert
from llamasrv.models.sources import Folder
from tests.models.checkpoints import CONFIG, save

WORDS = ["[UNK]", "[CLS]", "[SEP]", "Cat", "##s"]
MODULES = [{"path": "", "type": "models.Transformer"}, {"path": "1_Pooling", "type": "models.Pooling"}]
FILES = {
    "config.json": CONFIG | {"architectures": ["BertModel"], "vocab_size": len(WORDS)},
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    "tokenizer.json": {
        "model": {
            "type": "WordPiece",
            "vocab": {word: token for token, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
        },
        "added_tokens": [{"id": token, "content": WORDS[token], "special": True} for token in range(3)],
        "normalizer": {"type": "BertNormalizer", "lowercase": False, "strip_accents": None},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    },
}


def test_a_cased_model_with_cls_pooling_and_its_own_ids(tmp_path):
    metadata = Bert(Folder(save(tmp_path, FILES))).metadata
    assert metadata["bert.pooling_type"] == 2
    assert metadata["tokenizer.ggml.tokens"] == ["[UNK]", "[CLS]", "[SEP]", "▁Cat", "s"]
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("unknown", "bos", "seperator")] == [0, 1, 2]
    assert metadata["tokenizer.ggml.normalizer.lowercase"] is False
    assert metadata["tokenizer.ggml.normalizer.strip_accents"] is False


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"modules.json": [*MODULES, {"path": "2_Dense", "type": "models.Dense"}]}, "module of type Dense"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "pooling max_tokens"),
        ({"config.json": FILES["config.json"] | {"architectures": ["BertForSequenceClassification"]}}, "2 labels"),
        ({"config.json": FILES["config.json"] | {"position_embedding_type": "alibi"}}, "'alibi'"),
        ({"tokenizer.json": FILES["tokenizer.json"] | {"normalizer": None}}, "does not split text as BERT"),
        ({"tokenizer.json": FILES["tokenizer.json"] | {"post_processor": None}}, "does not frame text"),
    ],
    ids=range(6),
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, cache, changes, cause):
    with pytest.raises(ModelError, match=cause):
        resolve(save(tmp_path / "bert", FILES | changes))
