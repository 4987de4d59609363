"""`profile ops`."""

import csv

import numpy as np
import pytest

from llamasrv.cli import main
from llamasrv.errors import RequestError
from llamasrv.native.bench.op_timer import ObservedContext
from llamasrv.profiling import ops


def test_observing_leaves_the_logits_as_they_were(model):
    tokens = model.vocab.encode("The capital of France is")
    with model.context(n_ctx=32) as plain, ObservedContext(model, n_ctx=32) as observed:
        np.testing.assert_allclose(observed.slot().eval(tokens), plain.slot().eval(tokens), atol=1e-3)
        assert len(observed.seconds) > 10 * model.n_layer


@pytest.mark.usefixtures("our_kernels")
def test_the_csv_has_each_matmul_with_the_shape_of_its_weights(model, model_path, tmp_path, capsys):
    flags = ["--prompt-tokens", "4", "--depth", "3", "--repeat", "2", "--type-k", "q8_0", "--out", str(tmp_path)]
    assert main(["profile", "ops", "--model", str(model_path), *flags]) == 0
    assert capsys.readouterr().out.count("Observing changes the pass by") == 2
    with (tmp_path / "ops.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))

    def shapes(phase, **wanted):
        found = [row for row in rows if row["phase"] == phase and all(wanted[key] in row[key] for key in wanted)]
        return [(row["op_name"], row["m"], row["n"], row["k"], row["quant_type"]) for row in found]

    assert shapes("decode", operand="ffn_up.weight") == [("MUL_MAT", "1536", "1", "576", "q8_0")] * model.n_layer
    assert shapes("prefill", operand="blk.0.ffn_down") == [("MUL_MAT", "576", "4", "1536", "q8_0")]
    assert shapes("decode", tensor="result_output") == [("MUL_MAT", "49152", "1", "576", "q8_0")]
    assert shapes("decode", operand="token_embd", op_name="GET_ROWS") == [("GET_ROWS", "576", "1", "", "q8_0")]
    assert {shape[3:] for shape in shapes("decode", op_name="FLASH_ATTN_EXT")} == {("64", "q8_0")}
    assert not {"VIEW", "RESHAPE", "PERMUTE"} & {row["op_name"] for row in rows}
    for row in rows:
        is_matmul = row["op_name"] == "MUL_MAT" and row["operand"].endswith(".weight")
        is_ours = is_matmul or row["op_name"] in ("FLASH_ATTN_EXT", "ADD", "MUL", "RMS_NORM", "SWIGLU")
        assert row["framework"] == "llama.cpp"
        assert row["kernel_source"].startswith("llamasrv" if is_ours else "ggml-")
    assert all(row["version"] and row["device"] and float(row["latency_ms"]) > 0 for row in rows)


def test_a_prompt_must_fit_one_pass(tiny):
    with pytest.raises(RequestError, match="n_batch=8"):
        ops(tiny(), prompt_tokens=9, n_batch=8)
