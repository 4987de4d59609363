"""SmolVLM-256M as two GGUF files. Run this module to print their folder."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from source import CACHE, llama_cpp_source

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONVERTER_NEEDS = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf<5"]


def smolvlm_folder():
    """llama.cpp's own converter makes them, in an environment that is thrown away, as it needs torch."""
    # CACHE is already named after the converter's version, and this file holds all else that the result depends on.
    folder = CACHE / f"SmolVLM-GGUF-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    checkpoint = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        python, out = Path(scratch, "bin", "python"), Path(scratch, "out")
        out.mkdir()
        for command in (
            [sys.executable, "-m", "venv", scratch],
            [python, "-m", "pip", "install", "--quiet", "--no-compile", *CONVERTER_NEEDS],
            [python, converter, checkpoint, "--outtype", "q8_0", "--outfile", out / "SmolVLM-Q8_0.gguf"],
            [python, converter, checkpoint, "--outtype", "f16", "--mmproj", "--outfile", out / "mmproj-F16.gguf"],
        ):
            subprocess.run(command, check=True, stdout=sys.stderr)
        return out.rename(folder)


if __name__ == "__main__":
    print(smolvlm_folder())
