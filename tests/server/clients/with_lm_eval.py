import json
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}

url, tokenizer = sys.argv[1:]
rows = [{"country": country, "capital": capital} for country, capital in CAPITALS.items()]
Path("capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
shared = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}},
    "test_split": "test",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_target": "capital",
}
choose = {
    "output_type": "multiple_choice",
    "doc_to_choice": list(CAPITALS.values()),
    "metric_list": [{"metric": "acc"}],
}
write = {
    "output_type": "generate_until",
    "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4},
    "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
}
results = lm_eval.simple_evaluate(
    model="local-completions",
    model_args={"base_url": f"{url}/v1/completions", "model": tokenizer, "tokenizer_backend": "huggingface"},
    batch_size=3,
    tasks=[{"task": "choose", **shared, **choose}, {"task": "write", **shared, **write}],
    task_manager=TaskManager(include_defaults=False),
    torch_random_seed=None,
    bootstrap_iters=0,
)["results"]
assert results["choose"]["acc,none"] == 1, results
assert results["write"]["exact_match,none"] > 0.6, results
