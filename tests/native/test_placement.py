"""Placement tests that need no RPC workers. The others are in tests/rpc."""

import re

import pytest

from llamasrv import LLM, Embedder, native
from llamasrv._options import checked
from llamasrv.errors import LibraryError, RequestError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.devices import rpc as _rpc
from llamasrv.native.devices.machine import Gpu
from llamasrv.native.devices.options import PlacementOptions


@pytest.mark.parametrize("kind", [native.Model, LLM, Embedder])
def test_a_build_without_rpc_says_how_to_get_one(tiny, kind):
    if raw.ggml_backend_reg_by_name(b"RPC"):
        pytest.skip("this build has RPC")
    with pytest.raises(LibraryError, match=r"-DGGML_RPC=ON.*LLAMASRV_LIB_PATH"):
        kind(tiny(), rpc="127.0.0.1:50052")


def test_the_rpc_protocol_version_is_that_of_the_pinned_llama_cpp(upstream):
    header = (upstream / "ggml/include/ggml-rpc.h").read_text()
    assert tuple(map(int, re.findall(r"RPC_PROTO_M..OR_VERSION +(\d+)", header))) == _rpc.PROTOCOL


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("rpc", "a.lan:1, 10.0.0.2:65535", ["a.lan:1", "10.0.0.2:65535"]),
        ("tensor_split", "3, 0.5", [3, 0.5]),
        ("tensor_split", "3/1", [3, 1]),
        ("split_mode", "Tensor", "tensor"),
        ("override_tensor", r"blk\.\d{1,2}\.a=CPU, (?=b)=RPC0", {r"blk\.\d{1,2}\.a": "CPU", "(?=b)": "RPC0"}),
    ],
)
def test_the_spellings_of_flags(name, text, value):
    assert checked(PlacementOptions, {name: text})[name] == value


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(({"rpc": bad}, "is not HOST:PORT") for bad in ("host", "h:0", "h:65536", "[::1]:5", "tcp://h:5", "h:5x")),
        ({"rpc": [f"h:{port}" for port in range(1, 20)]}, "at most 14"),
        ({"tensor_split": "1,-1"}, "greater than or equal to 0"),
        ({"tensor_split": "nan"}, "finite"),
        ({"tensor_split": [1, 1]}, "no GPU and no rpc worker"),
        ({"device": "CUDA0"}, "no device 'CUDA0'"),
        ({"split_mode": "tensor"}, "needs devices"),
        ({"split_mode": 1}, "'layer', 'none', 'row' or 'tensor'"),
        ({"main_gpu": 1}, "only with split_mode none"),
        ({"override_tensor": "exps"}, "not PATTERN=DEVICE"),
        ({"override_tensor": "(=CPU"}, "not a regular expression"),
        ({"override_tensor": "exps=CPU"}, "'exps' matches no tensor"),
        ({"override_tensor": "ffn=CPU,ffn_up=CPU"}, "'ffn_up' matches no tensor"),
        ({"n_cpu_moe": 2}, "no experts"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(tiny, monkeypatch, options, complaint):
    monkeypatch.setattr(machine, "gpus", list)
    with pytest.raises(RequestError, match=complaint) as caught:
        LLM(tiny(), **options)
    assert caught.value.param.startswith(*options)


def test_options_that_ask_for_the_cpu_hold_there(tiny):
    with LLM(tiny("moe"), device="none", n_cpu_moe=-1, split_mode="none", main_gpu=0) as llm:
        assert llm.complete("a", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_each_card_counts_once_and_integrated_ones_only_without_cards():
    cuda, vulkan = (Gpu(name, "card", 1, 1, f"{name}0", bus_id="0000:01:00.0") for name in ("CUDA", "Vulkan"))
    inside, twin = (Gpu(name, "chip", 1, 1, f"{name}1", is_integrated=True) for name in ("Vulkan", "OpenCL"))
    assert machine.preferred([cuda, vulkan, inside]) == [cuda]
    assert machine.preferred([inside, twin]) == [inside]
