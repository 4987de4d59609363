"""The options that say which devices hold a model, and which part each one holds."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from llamasrv._options import INT32_MAX, CommaList, StrictDict, split_commas


def _check_endpoints(value: list[str]) -> list[str]:
    for endpoint in value:
        if not (match := re.fullmatch(r"[\w.-]+:([0-9]{1,5})", endpoint)) or not 0 < int(match[1]) < 2**16:
            raise ValueError(f"{endpoint!r} is not HOST:PORT, with a host name or an IPv4 address.")
    return value


def _parse_tensor_split(value: Any) -> Any:
    """Split a string at commas or slashes, as llama.cpp's `--tensor-split` does."""
    return split_commas(value.replace("/", ",")) if isinstance(value, str) else value


def _parse_overrides(value: Any) -> Any:
    """Turn `PATTERN=DEVICE,...` into a dict. The first rule for a pattern wins."""
    if not isinstance(value, str):
        return value
    rules: dict[str, str] = {}
    # Do not split at a comma in a regex quantifier, such as {1,2}.
    for rule in re.split(r",(?![0-9]*\})", value):
        pattern, _, device = map(str.strip, rule.rpartition("="))
        if not (pattern and device):
            raise ValueError(f"{rule!r} is not PATTERN=DEVICE, as in exps=CPU.")
        rules.setdefault(pattern, device)
    return rules


def _check_patterns(rules: dict[str, str]) -> dict[str, str]:
    for pattern in rules:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
    return rules


class PlacementOptions(StrictDict, total=False):
    n_gpu_layers: Annotated[
        int | None,
        Field(default=None, ge=-1, le=INT32_MAX, description="Layers on the GPU; -1 is all. Default: all that fit."),
    ]
    rpc: Annotated[
        CommaList,
        AfterValidator(_check_endpoints),
        Field(default=[], description="ggml-rpc-server workers, as HOST:PORT and commas. For trusted networks only."),
    ]
    device: Annotated[
        CommaList,
        Field(default=[], description="The devices to use, as in RPC0,CUDA1; or none. Default: workers, then GPUs."),
    ]
    tensor_split: Annotated[
        list[Annotated[float, Field(ge=0, le=1e30)]],
        BeforeValidator(_parse_tensor_split),
        Field(default=[], description="Each device's share of the model, as in 3,1. Default: by free memory."),
    ]
    split_mode: Annotated[
        Literal["layer", "none", "row", "tensor"],
        BeforeValidator(lambda name: str(name).lower()),
        Field(default="layer", description="What devices share out: layer, row or tensor; none uses only main_gpu."),
    ]
    main_gpu: Annotated[int, Field(default=0, ge=0, description="The index of the one device of split_mode none.")]
    override_tensor: Annotated[
        dict[Annotated[str, Field(max_length=4096)], str],
        BeforeValidator(_parse_overrides),
        AfterValidator(_check_patterns),
        Field(default={}, description="Where the tensors that match a regex go, as PATTERN=DEVICE and commas."),
    ]
    n_cpu_moe: Annotated[
        int | None,
        Field(
            default=None,
            ge=-1,
            le=1024,
            description="Layers whose experts stay on the CPU; -1 is all. Default: the fewest that let the rest fit.",
        ),
    ]
