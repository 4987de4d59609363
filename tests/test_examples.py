import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, argument, typed=None):
    command = [sys.executable, EXAMPLES / name, argument]
    return subprocess.run(command, input=typed, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("low_level_loop.py", None, ["The capital of France is Paris"]),
        ("low_level_chat.py", "What is the capital of France? One word.\n", ["Paris", "tokens in the cache"]),
        ("high_level.py", None, ["Paris", "Tokyo", "City(name="]),
        ("classify_file.py", "Wonderful, I love it!\r\n\nAwful, it broke at once.\n", ["positive (", "negative ("]),
        ("perplexity.py", "The sky is blue.\n\nBlue the is sky.\n", ["'The sky is blue.'", "'Blue the is sky.'"]),
    ],
)
def test_an_example_runs(model_path, name, typed, expected):
    output = run(name, model_path, typed)
    assert [text for text in expected if text not in output] == []


def test_the_openai_client_example_runs(url):
    assert len(run("openai_client.py", f"{url}/v1").split()) > 3
