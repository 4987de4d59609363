"""Turns the placement options into llama.cpp's devices, and foresees what each of those will hold."""

from __future__ import annotations

import ctypes
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from llamasrv.errors import RequestError
from llamasrv.native import _rpc, machine, raw
from llamasrv.native._options import checked, only
from llamasrv.native.machine import Gpu
from llamasrv.native.placement import PlacementOptions

# ggml's scheduler aborts past 16 backends. The CPU is one, and a BLAS library may be another.
MOST_DEVICES = 14
EXPERTS = r"\.ffn_(gate_up|gate|up|down)_(ch)?exps"


class Placement:
    """The devices of one model. An option that could not take effect on them is refused."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        """Of `given`, only the `PlacementOptions` count."""
        self._options = options = checked(PlacementOptions, only(PlacementOptions, given))
        if len(options["rpc"]) > MOST_DEVICES:
            raise RequestError(f"A model can use at most {MOST_DEVICES} devices, so name fewer workers.", "rpc")
        workers = _rpc.connect(options["rpc"])
        self.devices = _chosen(_remote(workers), options)
        """In the order of `tensor_split`, with the memory that each had free before the model came."""
        addresses = {gpu.address for gpu in self.devices}
        self.workers = [worker for worker in workers if addresses.intersection(worker.devices)]
        self._rules = [(pattern, self._index(name)) for pattern, name in options["override_tensor"].items()]
        if count := options["n_cpu_moe"]:
            layers = r"\d+" if count < 0 else "|".join(map(str, range(count)))
            self._rules.append((rf"blk\.({layers}){EXPERTS}", None))
        self._check_split()

    @property
    def needs_devices(self) -> str | None:
        """The option, if any, that would have no effect if the whole model stayed on this CPU."""
        return next((name for name in ("rpc", "tensor_split") if self._options.get(name)), None)

    def in_use(self, n_gpu_layers: int | None) -> list[Gpu]:
        """The devices, unless all of the weights stay on the CPU."""
        return self.devices if n_gpu_layers != 0 or any(index is not None for _, index in self._rules) else []

    def local_names(self) -> list[str]:
        """The value of `device` for a model that should stay beside this one, but on this machine."""
        return [gpu.device for gpu in self.devices if gpu.backend != "RPC"] or ["none"]

    def apply(self, params: Any) -> None:
        """`params` keeps the arrays alive."""
        options = self._options
        if options["n_gpu_layers"] is not None:
            params.n_gpu_layers = options["n_gpu_layers"]
        if not self.in_use(options["n_gpu_layers"]) and (name := self.needs_devices):
            raise RequestError(f"{name} has no effect while the whole model stays on this CPU. Leave it out.", name)
        params.devices = (ctypes.c_void_p * (len(self.devices) + 1))(*(gpu.address for gpu in self.devices))
        # For `none` the list has only the main GPU by now.
        params.split_mode = getattr(raw, f"LLAMA_SPLIT_MODE_{options['split_mode'].upper()}")
        if options["tensor_split"]:
            params.tensor_split = (ctypes.c_float * raw.llama_max_devices())(*self._shares())
        if self._rules:
            cpu = raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU)
            rules = (raw.llama_model_tensor_buft_override * (len(self._rules) + 1))()
            for rule, (pattern, index) in zip(rules, self._rules, strict=False):
                rule.pattern = pattern.encode()
                rule.buft = raw.ggml_backend_dev_buffer_type(cpu if index is None else self.devices[index].address)
            params.tensor_buft_overrides = rules

    @property
    def has_rules(self) -> bool:
        return bool(self._rules)

    def check_rules(self, tensors: Iterable[str]) -> None:
        deciding = {self._rule_for(name) for name in tensors}
        for number, (pattern, _) in enumerate(self._rules):
            if number in deciding:
                continue
            if number == len(self._options["override_tensor"]):
                raise RequestError("n_cpu_moe finds no experts to move in those layers. Leave it out.", "n_cpu_moe")
            raise RequestError(
                f"override_tensor: {pattern!r} matches no tensor that an earlier pattern leaves. "
                "Tensors have names such as blk.0.ffn_up.weight.",
                "override_tensor",
            )

    def layer_shares(self, n_layer: int, n_gpu_layers: int) -> list[list[float]]:
        """For each device, its share of each layer. As in llama.cpp, the output is one more, and is offloaded first."""
        count = n_layer + 1 if n_gpu_layers < 0 else min(n_gpu_layers, n_layer + 1)
        shares, on_cpu = self._shares(), [0.0] * (n_layer + 1 - count)
        if self._options["split_mode"] in ("row", "tensor"):
            return [on_cpu + [share] * count for share in shares]
        # Rounded as C's floats are, or a layer on a boundary could land on the other side.
        bounds = [ctypes.c_float(bound).value for bound in accumulate(shares)][:-1]
        owners = [bisect_right(bounds, ctypes.c_float(layer / count).value) for layer in range(count)]
        return [on_cpu + [float(owner == index) for owner in owners] for index in range(len(shares))]

    def sort_weights(self, tensors: Mapping[str, int], n_layer: int) -> tuple[list[int], list[int]]:
        """The bytes that go wherever each layer goes, and those that a rule puts on each device."""
        by_layer, by_device = [0] * (n_layer + 1), [0] * len(self.devices)
        for name, size in tensors.items():
            if (number := self._rule_for(name)) is not None:
                if (index := self._rules[number][1]) is not None:
                    by_device[index] += size
            elif block := re.match(r"blk\.([0-9]+)\.", name):
                by_layer[min(int(block[1]), n_layer)] += size
            # The input stays on the CPU, but a model with no output matrix copies the embeddings for one.
            elif "embd" not in name or (name == "token_embd.weight" and "output.weight" not in tensors):
                by_layer[n_layer] += size
        return by_layer, by_device

    def _rule_for(self, tensor: str) -> int | None:
        return next((number for number, (pattern, _) in enumerate(self._rules) if re.search(pattern, tensor)), None)

    def _shares(self) -> list[float]:
        is_even = self._options["split_mode"] == "tensor"
        weights = self._options["tensor_split"] or [1 if is_even else gpu.free_bytes or 1 for gpu in self.devices]
        return [weight / sum(weights) for weight in weights]

    def _index(self, name: str) -> int | None:
        """`None` is the CPU."""
        return None if name.upper() == "CPU" else self.devices.index(_named(name, self.devices, "override_tensor"))

    def _check_split(self) -> None:
        shares, mode = self._options["tensor_split"], self._options["split_mode"]
        if shares and mode == "none":
            raise RequestError("tensor_split has no effect with split_mode none. Leave one out.", "tensor_split")
        if shares and len(shares) != len(self.devices):
            wanted = f"tensor_split needs one share for each device, and has {len(shares)}."
            raise RequestError(f"{wanted} {_listing(self.devices)}", "tensor_split")
        if shares and not any(shares):
            raise RequestError("tensor_split needs a share above 0.", "tensor_split")
        if mode in ("row", "tensor") and not self.devices:
            raise RequestError(f"split_mode {mode} needs devices to split over. {_listing([])}", "split_mode")


def _remote(workers: Sequence[_rpc.Worker]) -> list[Gpu]:
    """llama.cpp numbers them through the life of the process. Here each model counts its own from RPC0."""
    devices = [(worker.name, address) for worker in workers for address in worker.devices]
    return [replace(machine.gpu(address), name=name, device=f"RPC{n}") for n, (name, address) in enumerate(devices)]


def _chosen(remote: list[Gpu], options: PlacementOptions) -> list[Gpu]:
    names, local, main = options["device"], machine.gpus(), options["main_gpu"]
    if [name.lower() for name in names] in (["none"], ["cpu"]):
        devices = []
    else:
        # Workers come first, as in llama.cpp, so that the logits need not cross the network if there is a GPU here.
        devices = [_named(name, remote + local, "device") for name in names] or remote + machine.preferred(local)
    if len(set(devices)) < len(devices):
        raise RequestError("device names one device twice.", "device")
    if main and options["split_mode"] != "none":
        raise RequestError("main_gpu has an effect only with split_mode none. Set that, or leave it out.", "main_gpu")
    if main and main >= len(devices):
        raise RequestError(f"main_gpu counts from 0, so there is no device {main}. {_listing(devices)}", "main_gpu")
    devices = devices[main : main + 1] if options["split_mode"] == "none" else devices
    if len(devices) > MOST_DEVICES:
        raise RequestError(f"A model can use at most {MOST_DEVICES} devices. Choose among them with device.", "device")
    return devices


def _named(name: str, devices: Sequence[Gpu], option: str) -> Gpu:
    for gpu in devices:
        # The second is what llama-server's --override-tensor takes: a worker's own number for it, and the worker.
        own_number = [other for other in devices if other.name == gpu.name].index(gpu)
        if name.lower() in (gpu.device.lower(), f"{gpu.backend}{own_number}[{gpu.name}]".lower()):
            return gpu
    raise RequestError(f"{option}: there is no device {name!r}. {_listing(devices)}", option)


def _listing(devices: Sequence[Gpu]) -> str:
    names = ", ".join(f"{gpu.device} ({gpu.name})" for gpu in devices)
    return f"The devices are {names}." if names else "This model has no GPU and no rpc worker to use."
