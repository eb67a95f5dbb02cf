"""Reading weight files strictly, with errors that name the file and the cause."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmfuse_asd.errors import InputError


def read_safetensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> dict[str, Tensor]:
    """Return the tensors whose names start with one of the prefixes."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys() if name.startswith(prefixes)}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or is not a safetensors file ({error})") from error


def check_tensors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], complaint: str) -> None:
    """Raise the complaint, with examples, unless both have the same names and shapes."""
    problems = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "of another shape": [
            f"{name}, which is {list(found[name].shape)} instead of {list(value.shape)}"
            for name, value in expected.items()
            if name in found and found[name].shape != value.shape
        ],
    }
    if parts := [f"{len(names)} {kind}, such as {names[0]}" for kind, names in problems.items() if names]:
        raise InputError(f"{complaint}. Tensors: {'; '.join(parts)}")


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Identify a set of weights by about a thousand values of each, whatever their names, order and device.

    The values are rounded to bfloat16, so that weights held in that type keep their fingerprint.
    """
    digests = []
    for tensor in tensors:
        # An odd step does not keep to one column of a matrix.
        sample = tensor.detach().flatten()[:: tensor.numel() // 1024 | 1].bfloat16().contiguous()
        digests.append(hashlib.sha256(sample.cpu().view(torch.int16).numpy().astype("<i2").tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
