"""Each option of `LLM` is honoured by a tool, or refused by name."""

import argparse

import pytest

from llamasrv import cli, profiling
from llamasrv._options import checked
from llamasrv.api.options import LLMOptions
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.errors import RequestError
from llamasrv.profiling import diagnosis
from llamasrv.profiling.options import flags
from llamasrv.profiling.servers import llama_server_command

PLACED = {"device": ["CUDA1", "CUDA0"], "tensor_split": [3.0, 0.5], "override_tensor": {r"\d{1,2}": "CPU", "a": "CPU"}}


@pytest.mark.parametrize("tool", sorted(set(profiling.__all__) - {"doctor"}))
def test_adapters_and_images_are_refused(tool, tiny):
    for name, value in {"lora": "a=a.gguf", "mmproj": "a.gguf", "image_hosts": "a"}.items():
        with pytest.raises(RequestError, match=name):
            getattr(profiling, tool)(tiny(), **{name: value})
    with pytest.raises(SystemExit):
        cli.main(["profile", tool, "--lora", "a.gguf"])


def test_the_gate_refuses_rpc_workers(tiny):
    with pytest.raises(RequestError, match="a worker serves one process"):
        profiling.compare(tiny(), rpc="127.0.0.1:50052")


def test_printed_flags_give_the_same_options():
    options = PLACED | {"rpc": ["a:1", "b:2"], "mmap": False, "n_gpu_layers": 0, "n_cpu_moe": -1}
    add_flags(parser := argparse.ArgumentParser(), LLMOptions)
    assert given_options(parser.parse_args(flags(options)), LLMOptions).items() >= options.items()


def test_an_external_llama_server_gets_the_same_placement():
    command = " ".join(llama_server_command("llama-server", "m.gguf", checked(LLMOptions, PLACED | {"n_cpu_moe": -1})))
    assert "--device CUDA1,CUDA0 --tensor-split 3.0,0.5" in command
    assert command.endswith(r"--override-tensor \d{1,2}=CPU,a=CPU --cpu-moe")


def test_doctor_reports_a_placement_that_cannot_hold(tiny, monkeypatch):
    monkeypatch.setattr(diagnosis, "WATCH_SECONDS", 0.01)
    findings = {found["check"]: found for found in profiling.doctor(tiny(), device="XPU7")["findings"]}
    assert (findings["placement"]["status"], findings["memory"]["status"]) == ("problem", "skipped")
    assert "no device 'XPU7'" in findings["placement"]["detail"]
