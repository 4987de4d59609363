"""Stored results, as an editor or a script leaves them."""

import json
import math
from pathlib import Path

import pytest

from llamasrv import profiling
from llamasrv.errors import RequestError
from llamasrv.profiling.tracing import recording

RECORDING = Path(__file__).parents[1] / "compatibility" / "v1" / "recording.jsonl"


@pytest.mark.parametrize("newline", ["\r", "\r\n", "\n\n"])
def test_a_recording_with_other_line_ends(tmp_path, newline):
    (copy := tmp_path / RECORDING.name).write_bytes(RECORDING.read_text().replace("\n", newline).encode("utf-8-sig"))
    assert recording.load(copy) == recording.load(RECORDING)


def test_a_sweep_row_without_a_speed_is_measured_again_and_one_with_nan_is_named(tiny, tmp_path):
    log, options = (
        tmp_path / "sweep.jsonl",
        {"threads": 1, "prompt": "a", "max_tokens": 2, "rounds": 1, "out": tmp_path},
    )
    (row,) = profiling.sweep(tiny(), **options)["rows"]
    log.write_text(json.dumps(row | {"tokens_per_second": None}))
    assert profiling.sweep(tiny(), **options)["rows"][0]["tokens_per_second"] > 0
    log.write_text(json.dumps(row | {"elapsed_seconds": math.nan}))
    with pytest.raises(RequestError, match=r"Line 1 of .*elapsed_seconds"):
        profiling.sweep(tiny(), **options)
