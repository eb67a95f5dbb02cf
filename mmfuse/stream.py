"""A batch of feature sequences with their times."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from mmfuse.checks import HALF, check_device, check_mask, check_positive, check_shape, check_tensor, is_number
from mmfuse.clock import Stamps, check_times, clock_device, exact
from mmfuse.dates import as_times
from mmfuse.moving import combine_masks, move_mask


class Stream:
    """The tokens of one source, such as a microphone, a camera or a sensor, and when each was taken.

    Args:
        features: ``[B, L, C]``.
        times: ``[B, L]`` or ``[L]``, in any unit and any order: float64, float32 or int64. Arrays and columns of
            datetimes or timedeltas become int64 nanoseconds, and NaT is an absent token.
        rate: tokens per unit of time, in place of ``times``. It gives float64 times.
        start: with ``rate``, the time of the first token: a number or ``[B]``. With a datetime or a timedelta, the
            rate is per second.
        mask: ``[B, L]``, or ``[B, 1]`` for the whole stream; True where a token is present. It covers padding, gaps
            and missing streams alike. An absent token may hold anything, NaN included, in features and time.
        timeless: the tokens have no time, like a note or static features. Every token and query sees them, with no
            bias and no RoPE, and they see only timeless tokens.

    Example:
        >>> Stream(torch.zeros(8, 3, 6), rate=50, start=1.0).times
        tensor([1.0000, 1.0200, 1.0400], dtype=torch.float64)
    """

    _kind: str | None = None  # of the datetimes that the times were

    def __init__(
        self,
        features: Tensor,
        times: Any = None,
        *,
        rate: float | None = None,
        start: Any = 0.0,
        mask: Tensor | None = None,
        timeless: bool = False,
    ) -> None:
        check_tensor("features of the stream", features, "[B, L, C]")
        if timeless != (times is None and rate is None):
            raise ValueError(
                "the stream is timeless, so it takes neither times nor a rate"
                if timeless
                else "the stream has no clock; give times, a rate in tokens per unit of time, or timeless=True"
            )
        device = clock_device(features.device)
        self.features, self.rate, self.start, self.mask = features, rate, start, mask
        self._times, known, self._kind = as_times("times of the stream", times, device)
        if isinstance(start, (np.float32, np.float16)):  # as a tensor, it is checked for what it has lost
            self.start = torch.as_tensor(start, device=device)
        elif not isinstance(start, Tensor) and not is_number(start):
            self.start, known, self._kind = as_times("start of the stream", start, device)
        self._check("the stream")
        if self._kind is not None and rate is not None:
            ticks = torch.arange(features.shape[1], dtype=torch.float64, device=device) * (1e9 / rate)
            self._times, self.rate, self.start = self.start[..., None] + ticks.round().long(), None, 0.0
            known = None if known is None else known[..., None]
        if known is not None:
            self.mask = combine_masks(mask, known.expand(features.shape[:2]), features.device)
        # Compilers and `torch.load` take no numpy scalars.
        self.rate = None if self.rate is None else float(self.rate)
        self.start = self.start if isinstance(self.start, Tensor) else float(self.start)

    @property
    def timeless(self) -> bool:
        """Whether the tokens have no times."""
        return self._times is None and self.rate is None

    @property
    def times(self) -> Tensor:
        """The tokens' times, ``[B, L]`` or ``[L]``."""
        if self._times is not None:
            return self._times
        if self.rate is None:
            raise ValueError("the stream is timeless, and this needs its times")
        device = clock_device(self.features.device)
        offsets = torch.arange(self.features.shape[1], dtype=torch.float64, device=device) / exact(self.rate)
        if isinstance(self.start, Tensor):
            return self.start.to(device).double()[..., None] + offsets
        return offsets + exact(self.start)

    @property
    def present(self) -> Tensor:
        """The mask in full, ``[B, L]``."""
        shape = self.features.shape[:2]
        return self.features.new_ones(shape, dtype=torch.bool) if self.mask is None else self.mask.expand(shape)

    def masked(self, keep: Tensor) -> "Stream":
        """Return the stream with tokens absent also where ``keep``, ``[B, L]`` or ``[B, 1]``, is False."""
        (batch, length, _), device = self.features.shape, self.features.device
        check_mask("keep", keep, batch, length, device, torch.device("cpu"))
        stream = self._map(lambda _, tensor: tensor)
        stream.mask = combine_masks(self.mask, keep, device)
        return stream

    def to(self, *args: Any, **kwargs: Any) -> "Stream":
        """Move the stream as ``Tensor.to`` moves its features. A dtype applies to features, never to times."""
        features = self.features.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)

        def move(name: str, tensor: Tensor) -> Tensor:
            if name == "mask":
                return move_mask(tensor, features.device, non_blocking)
            if name == "features":
                return features
            return tensor.to(clock_device(features.device), non_blocking=non_blocking)

        return self._map(move)

    def pin_memory(self) -> "Stream":
        """Return the stream in pinned memory. ``DataLoader(pin_memory=True)`` calls this."""
        return self._map(lambda _, tensor: tensor.pin_memory())

    def _map(self, function: Callable[[str, Tensor], Tensor]) -> "Stream":
        leaves, context = _flatten(self)
        return _unflatten([function(key.name, leaf) for key, leaf in leaves], context)

    def __repr__(self) -> str:
        clock = f"rate={self.rate}" if self._times is None else f"times={list(self._times.shape)}"
        clock = "timeless=True" if self.timeless else clock
        mask = None if self.mask is None else list(self.mask.shape)
        return f"Stream(features={list(self.features.shape)}, {clock}, mask={mask})"

    def _check(self, name: str) -> None:
        check_tensor(f"features of {name}", self.features, "[B, L, C]")
        batch, length, _ = self.features.shape
        device = self.features.device
        check_mask(f"mask of {name}", self.mask, batch, length, device)
        has_start = isinstance(self.start, Tensor) or self.start != 0
        if self._times is not None:
            if self.rate is not None or has_start:
                raise ValueError(f"{name} has times and also a rate or a start; give times alone, or rate and start")
            check_times(f"times of {name}", self._times, batch, length, device)
            return
        if self.rate is None:
            if has_start:
                raise ValueError(f"{name} is timeless, so it takes no start")
            return
        check_positive(f"rate of {name}", self.rate)
        if isinstance(self.start, Tensor):
            check_shape(f"start of {name}", self.start, (batch,), ())
            check_device(f"start of {name}", self.start, device, clock_device(device))
            if self.start.dtype in HALF:
                raise ValueError(f"start of {name} is {self.start.dtype}, too coarse for a time; pass float64")
        elif not is_number(self.start) or not -math.inf < self.start < math.inf:
            raise ValueError(f"start of {name} must be a finite number or a tensor [B], got {self.start!r}")

    def _stamps(self, name: str) -> Stamps:
        times = self.times
        narrow_start = isinstance(self.start, Tensor) and self.start.dtype == torch.float32
        return Stamps(f"times of {name}", times, self.mask, torch.float32 if narrow_start else times.dtype)


def _flatten(stream: Stream) -> tuple[list[tuple[Any, Any]], list[Any]]:
    """The leaves are the stream's tensors. A rate, a plain start and the kind of times belong to the structure."""
    fields = {"features": stream.features, "_times": stream._times, "start": stream.start, "mask": stream.mask}
    start = stream.start if is_number(stream.start) else None
    leaves = {name: value for name, value in fields.items() if value is not None and value is not start}
    context = [list(leaves), stream.rate, start, *([] if stream._kind is None else [stream._kind])]
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in leaves.items()], context


def _flatten_without_keys(stream: Stream) -> tuple[list[Any], list[Any]]:
    leaves, context = _flatten(stream)
    return [leaf for _, leaf in leaves], context


def _unflatten(leaves: Iterable[Any], context: list[Any]) -> Stream:
    stream = object.__new__(Stream)  # unchecked, since tools put other things than tensors in the leaves
    names, stream.rate, stream.start, *kind = context
    stream._kind = kind[0] if kind else None
    stream._times = stream.mask = None
    for name, leaf in zip(names, leaves, strict=True):
        setattr(stream, name, leaf)
    return stream


pytree.register_pytree_node(
    Stream, _flatten_without_keys, _unflatten, serialized_type_name="mmfuse.Stream", flatten_with_keys_fn=_flatten
)
torch.serialization.add_safe_globals([Stream])


def given_streams(streams: Mapping[str, Stream | None]) -> dict[str, Stream]:
    """Check a mapping of streams that belong to one batch, and leave out those that are None."""
    if not isinstance(streams, Mapping):
        raise TypeError(f"streams must be a dict of names to Stream objects, got {type(streams).__name__}")
    given = {name: stream for name, stream in streams.items() if stream is not None}
    for name, stream in given.items():
        if not isinstance(stream, Stream):
            raise TypeError(
                f'stream "{name}" must be a Stream, got {type(stream).__name__}; '
                "wrap features as Stream(features, times) or Stream(features, rate=...)"
            )
        stream._check(f'stream "{name}"')
        first_name, first = next(iter(given.items()))
        if stream.features.shape[0] != first.features.shape[0]:
            raise ValueError(
                f'stream "{name}" has a batch of {stream.features.shape[0]}, '
                f'but stream "{first_name}" has {first.features.shape[0]}'
            )
        check_device(f'stream "{name}"', stream.features, first.features.device)
    return given
