"""Turns the placement options into llama.cpp's devices, and says which layers and tensors go on each."""

from __future__ import annotations

import copy
import ctypes
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from llamasrv._options import checked, only
from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native.devices import machine, rpc, trials
from llamasrv.native.devices.machine import Gpu
from llamasrv.native.devices.options import PlacementOptions

# ggml's scheduler aborts past 16 backends. The CPU is one, and a BLAS library may be another.
MAX_DEVICES = 14
_ASKING_FOR_GPUS = ("n_gpu_layers", "n_cpu_moe", "tensor_split", "override_tensor")
EXPERTS = r"\.ffn_(gate_up|gate|up|down)_(ch)?exps"


class Placement:
    """The devices of one model, and how it is split over them. An option that could not take effect is refused."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        """Connect to any RPC workers and choose the devices. Only the `PlacementOptions` in `given` are read."""
        self._options = options = checked(PlacementOptions, only(PlacementOptions, given))
        if len(options["rpc"]) > MAX_DEVICES:
            raise RequestError(f"A model can use at most {MAX_DEVICES} devices, so name fewer workers.", "rpc")
        workers = rpc.connect(options["rpc"])
        self.devices = _select_devices(_remote_devices(workers), options)
        """In the order of `tensor_split`, with the memory that each had free before the model was loaded."""
        addresses = {gpu.address for gpu in self.devices}
        self.workers = [worker for worker in workers if addresses.intersection(worker.devices)]
        self._rules = [(pattern, self._device_index(name)) for pattern, name in options["override_tensor"].items()]
        """Tensor overrides: a regular expression, and a device's index or None for the CPU. The first match wins."""
        self._rules += _expert_rules(options["n_cpu_moe"] or 0)
        self._check_split()

    def with_cpu_experts(self, n_cpu_moe: int) -> Placement:
        """Return a copy, to estimate by, that has another `n_cpu_moe`."""
        other = copy.copy(self)
        other._rules = [*self._rules[: len(self._options["override_tensor"])], *_expert_rules(n_cpu_moe)]
        return other

    @property
    def needs_devices(self) -> str | None:
        """The option, if any, that would have no effect if the whole model stayed on this CPU."""
        return next((name for name in ("rpc", "tensor_split") if self._options.get(name)), None)

    def in_use(self, n_gpu_layers: int | None) -> list[Gpu]:
        """Return the devices, or none if all of the weights stay on the CPU."""
        return self.devices if n_gpu_layers != 0 or any(index is not None for _, index in self._rules) else []

    def is_wholly_on_gpus(self, n_layer: int) -> bool:
        """Return whether this machine's GPUs hold every layer and every overridden tensor."""
        layers = self._options["n_gpu_layers"]
        is_local = bool(self.devices) and not self.workers
        has_all_layers = layers is None or layers < 0 or layers > n_layer
        return is_local and has_all_layers and not self.keeps_tensors_on_cpu

    @property
    def keeps_tensors_on_cpu(self) -> bool:
        """Whether `override_tensor` or `n_cpu_moe` keeps any there."""
        return any(index is None for _, index in self._rules)

    def apply(self, params: Any) -> None:
        """Write the placement into `llama_model_params`, which keeps the arrays alive."""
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
        """Whether any tensor override is given, by `override_tensor` or `n_cpu_moe`."""
        return bool(self._rules)

    def check_rules(self, tensors: Iterable[str]) -> None:
        """Raise if an override applies to none of `tensors`."""
        matched = {self._rule_number(name) for name in tensors}
        for number, (pattern, _) in enumerate(self._rules):
            if number in matched:
                continue
            if number == len(self._options["override_tensor"]):
                raise RequestError("n_cpu_moe finds no experts to move in those layers. Leave it out.", "n_cpu_moe")
            raise RequestError(
                f"override_tensor: {pattern!r} matches no tensor that an earlier pattern leaves. "
                "Tensors have names such as blk.0.ffn_up.weight.",
                "override_tensor",
            )

    def layer_shares(self, n_layer: int, n_gpu_layers: int) -> list[list[float]]:
        """Return, for each device, its share of each layer.

        As in llama.cpp, the output counts as one more layer, and is the first to be offloaded.
        """
        count = n_layer + 1 if n_gpu_layers < 0 else min(n_gpu_layers, n_layer + 1)
        shares, on_cpu = self._shares(), [0.0] * (n_layer + 1 - count)
        if self._options["split_mode"] in ("row", "tensor"):
            return [on_cpu + [share] * count for share in shares]
        # Rounded as C's floats are, or a layer on a boundary could land on the other side.
        bounds = [ctypes.c_float(bound).value for bound in accumulate(shares)][:-1]
        owners = [bisect_right(bounds, ctypes.c_float(layer / count).value) for layer in range(count)]
        return [on_cpu + [float(owner == index) for owner in owners] for index in range(len(shares))]

    def is_overridden(self, tensor: str) -> bool:
        """Whether a rule places `tensor`, so that it does not go where its layer goes."""
        return self._rule_number(tensor) is not None

    def override_device(self, tensor: str) -> int | None:
        """Return the index of the device that a rule puts `tensor` on; None for the CPU, or if no rule matches."""
        number = self._rule_number(tensor)
        return None if number is None else self._rules[number][1]

    def _rule_number(self, tensor: str) -> int | None:
        return next((number for number, (pattern, _) in enumerate(self._rules) if re.search(pattern, tensor)), None)

    def _shares(self) -> list[float]:
        """Return each device's fraction of the offloaded layers: by `tensor_split`, or else by free memory."""
        is_even = self._options["split_mode"] == "tensor"
        weights = self._options["tensor_split"] or [1 if is_even else gpu.free_bytes or 1 for gpu in self.devices]
        return [weight / sum(weights) for weight in weights]

    def _device_index(self, name: str) -> int | None:
        """Return the index of the device called `name`, or None for the CPU."""
        return (
            None if name.upper() == "CPU" else self.devices.index(_find_device(name, self.devices, "override_tensor"))
        )

    def _check_split(self) -> None:
        shares, mode = self._options["tensor_split"], self._options["split_mode"]
        if shares and mode == "none":
            raise RequestError("tensor_split has no effect with split_mode none. Leave one out.", "tensor_split")
        if shares and len(shares) != len(self.devices):
            wanted = f"tensor_split needs one share for each device, and has {len(shares)}."
            raise RequestError(f"{wanted} {_describe_devices(self.devices)}", "tensor_split")
        if shares and not any(shares):
            raise RequestError("tensor_split needs a share above 0.", "tensor_split")
        if mode in ("row", "tensor") and not self.devices:
            raise RequestError(f"split_mode {mode} needs devices to split over. {_describe_devices([])}", "split_mode")


def _expert_rules(n_cpu_moe: int) -> list[tuple[str, int | None]]:
    layers = r"\d+" if n_cpu_moe < 0 else "|".join(map(str, range(n_cpu_moe)))
    return [(rf"blk\.({layers}){EXPERTS}", None)] if n_cpu_moe else []


def _remote_devices(workers: Sequence[rpc.Worker]) -> list[Gpu]:
    """Return the RPC workers' devices, named from RPC0 for each model. llama.cpp numbers them per process."""
    devices = [(worker.name, address) for worker in workers for address in worker.devices]
    return [replace(machine.gpu(address), name=name, device=f"RPC{n}") for n, (name, address) in enumerate(devices)]


def _select_devices(remote: list[Gpu], options: PlacementOptions) -> list[Gpu]:
    """Return the devices that `device`, `split_mode` and `main_gpu` select."""
    names, main = options["device"], options["main_gpu"]
    if [name.lower() for name in names] in (["none"], ["cpu"]):
        devices = []
    else:
        local = machine.gpus()
        usual = machine.preferred(local)
        # Whoever asks for a GPU gets it, however slow it is.
        if not (names or any(map(options.get, _ASKING_FOR_GPUS))):
            usual = list(filter(trials.is_worth_using, usual))
        # Workers come first, as in llama.cpp, so that the logits need not cross the network if there is a GPU here.
        devices = [_find_device(name, remote + local, "device") for name in names] or remote + usual
    if len(set(devices)) < len(devices):
        raise RequestError("device names one device twice.", "device")
    if main and options["split_mode"] != "none":
        raise RequestError("main_gpu has an effect only with split_mode none. Set that, or leave it out.", "main_gpu")
    if main and main >= len(devices):
        raise RequestError(
            f"main_gpu counts from 0, so there is no device {main}. {_describe_devices(devices)}", "main_gpu"
        )
    devices = devices[main : main + 1] if options["split_mode"] == "none" else devices
    if len(devices) > MAX_DEVICES:
        raise RequestError(f"A model can use at most {MAX_DEVICES} devices. Choose among them with device.", "device")
    return devices


def _find_device(name: str, devices: Sequence[Gpu], option: str) -> Gpu:
    for gpu in devices:
        # The second form, RPC0[host:port], is llama-server's: the device's number on its worker, and the worker.
        own_number = [other for other in devices if other.name == gpu.name].index(gpu)
        if name.lower() in (gpu.device.lower(), f"{gpu.backend}{own_number}[{gpu.name}]".lower()):
            return gpu
    raise RequestError(f"{option}: there is no device {name!r}. {_describe_devices(devices)}", option)


def _describe_devices(devices: Sequence[Gpu]) -> str:
    names = ", ".join(f"{gpu.device} ({gpu.name})" for gpu in devices)
    return f"The devices are {names}." if names else "This model has no GPU and no rpc worker to use."
