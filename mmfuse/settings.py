"""The settings of a :class:`mmfuse.JointFusion`, as they are given and as one tensor in its state dict.

The tensor passes unharmed through safetensors, casts to half precision and averages of weights. It starts with the
chances of dropout, which may differ among the models of an average, and goes on with the bits of a JSON object.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmfuse.checks import check_shape, check_window
from mmfuse.dates import as_length
from mmfuse.dropout import ModalityDropout
from mmfuse.timing import alibi_slopes

FORMAT = 1


def encode(settings: dict[str, Any]) -> Tensor:
    exact: dict[str, Any] = {"format": FORMAT} | settings
    dropout, hiding = exact.pop("dropout"), exact.pop("modality_dropout")
    hidden = [0.0 if hiding is None else hiding._chance(name) for name in settings["streams"]]
    chances = [dropout, hiding is not None and hiding.keep_one, *hidden]
    bits = np.unpackbits(np.frombuffer(json.dumps(exact).encode(), np.uint8))
    return torch.tensor([len(chances), *chances, *bits.tolist()], dtype=torch.float32, device="cpu")


def decode(saved: Tensor) -> dict[str, Any]:
    try:
        count, *numbers = saved.tolist()
        dropout, keep_one, *hidden = (round(chance, 6) for chance in numbers[: round(count)])
        bits = np.array(numbers[round(count) :])
        if len(bits) % 8 or (abs(bits - bits.round()) > 0.1).any():
            raise ValueError("not whole bytes")
        settings = dict(json.loads(np.packbits(bits > 0.5).tobytes()))
        version, hiding = settings.pop("format"), dict(zip(settings["streams"], hidden, strict=True))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise ValueError(
            'the saved settings of JointFusion, the entry "_extra_state", are damaged, or an average of different ones'
        ) from error
    settings["dropout"] = dropout
    hiding = {name: chance for name, chance in hiding.items() if chance}
    settings["modality_dropout"] = ModalityDropout(hiding, keep_one=keep_one > 0.5) if hiding else None
    if version != FORMAT:
        raise ValueError(f"the saved settings have format {version}, and this release reads {FORMAT}; upgrade mmfuse")
    return settings


def as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn settings into the arguments that build the module."""
    arguments = dict(settings)
    if arguments.pop("nanoseconds"):
        arguments["time_unit"] = _duration(settings["time_unit"])
        arguments["window"] = settings["window"] and tuple(_duration(side) for side in settings["window"])
    return arguments


def _duration(nanoseconds: float) -> np.timedelta64 | float:
    return np.timedelta64(round(nanoseconds), "ns") if math.isfinite(nanoseconds) else nanoseconds


def check_same(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Require the settings that change a result without changing the name or the shape of any weight."""
    names = [name for name in ("heads", "time_unit", "window", "rope_base") if not _close(saved[name], own[name])]
    names += ["joint_queries"] * (saved["joint_queries"] != own["joint_queries"])
    # Learned slopes are weights, and default ones follow from the settings above.
    fixed = not saved["learn_slopes"] and not own["learn_slopes"] and (saved["slopes"] or own["slopes"])
    names += ["slopes"] * bool(fixed and not _close(_slopes(saved), _slopes(own)))
    if names:
        was, now = (", ".join(f"{name}={side[name]}" for name in names) for side in (saved, own))
        raise ValueError(
            f"these weights were saved with {was}, but the module has {now}, so it would compute something else. "
            "Build it with JointFusion.from_state_dict(state), where you can also change a setting on purpose"
        )


def _slopes(settings: dict[str, Any]) -> list[float]:
    if settings["slopes"] is None:
        with torch.device("cpu"):
            return alibi_slopes(settings["heads"], settings["time_unit"]).tolist()
    return [slope / (settings["time_unit"] if settings["nanoseconds"] else 1) for slope in settings["slopes"]]


def _close(first: Any, second: Any) -> bool:
    """Compare numbers, or lists of them, that may have passed through float32."""
    if first is None or second is None:
        return first is second
    return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=1e-6, atol=0)


def read_window(window: Any, dated: bool) -> tuple[float, float] | None:
    if isinstance(window, tuple | list):
        window = tuple(as_length("each side of the window", side, dated) for side in window)
    check_window(window)
    return None if window is None else (float(window[0]), float(window[1]))


def read_slopes(slopes: Tensor | Sequence[float], heads: int, learned: bool) -> Tensor:
    values = torch.as_tensor(slopes, dtype=torch.float64, device="cpu").detach().clone()
    check_shape(f"slopes for {heads} heads", values, (heads,))
    if not ((values > (0 if learned else -math.inf)) & (values < math.inf)).all():
        raise ValueError(f"slopes must be finite{', and above 0 to be learned' * learned}, got {values.tolist()}")
    return values
