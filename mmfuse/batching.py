"""Pad ragged samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from mmfuse.stream import Stream


def collate(samples: Sequence[Any]) -> Any:
    """Batch samples that hold streams of different lengths, some of them absent. Use it as a ``collate_fn``.

    Samples may be dicts, tuples or lists, nested at will:

    - Streams, each with a batch of 1, are padded and masked. Where a sample lacks one or has None, it is absent.
    - In a dict with ``"query_times"``, ``[Q]``, those are padded and a ``"query_mask"`` is added. Other tensors of
      that dict with one row for each query, such as labels, are padded with zeros.
    - Anything else is stacked by torch's ``default_collate``.

    Example:
        >>> first = {"streams": {"imu": Stream(torch.ones(1, 3, 6), rate=50)}, "query_times": torch.zeros(2)}
        >>> batch = collate([first, {"streams": {}, "query_times": torch.zeros(1)}])
        >>> batch["streams"]["imu"].mask.tolist(), batch["query_mask"].tolist()
        ([[True, True, True], [False, False, False]], [[True, True], [True, False]])
    """
    if len(samples) == 0:
        raise ValueError("collate needs at least one sample")
    return _collate(samples, "sample")


def _collate(values: Sequence[Any], path: str) -> Any:
    given = [value for value in values if value is not None]
    if not given:
        return None
    first = given[0]
    if any(isinstance(value, Stream) for value in given):
        return _streams(values, path)
    if len(given) < len(values):
        raise ValueError(f"{path} is missing from some samples of the batch; only a Stream may be")
    if isinstance(first, Mapping):
        return _mapping(values, path)
    if isinstance(first, tuple | list):
        if any(len(value) != len(first) for value in values):
            raise ValueError(f"{path} must have the same length in every sample, got {[len(v) for v in values]}")
        columns = [_collate(column, f"{path}[{index}]") for index, column in enumerate(zip(*values, strict=True))]
        return first._make(columns) if hasattr(first, "_make") else type(first)(columns)
    if len(shapes := {tuple(value.shape) for value in values if hasattr(value, "shape")}) > 1:
        raise ValueError(
            f"{path} has the shapes {sorted(shapes)}; to be padded it must be a Stream, or have one row for each "
            'query and lie directly beside "query_times" in a dict'
        )
    return default_collate(list(values))


def _mapping(samples: Sequence[Mapping[Any, Any]], path: str) -> dict[Any, Any]:
    columns: dict[Any, list[Any]] = {
        key: [sample.get(key) for sample in samples] for sample in samples for key in sample
    }
    batch = {}
    if "query_times" in columns:
        times = columns.pop("query_times")
        if not all(isinstance(value, Tensor) and value.ndim == 1 for value in times):
            raise ValueError(f'{path}["query_times"] must be a tensor [Q] in every sample')
        masks = columns.pop("query_mask", [None] * len(samples))
        masks = [torch.ones_like(t, dtype=torch.bool) if m is None else m for t, m in zip(times, masks, strict=True)]
        batch = {"query_times": _pad(times, f'{path}["query_times"]'), "query_mask": _pad(masks, f"{path} masks")}
        for key, column in list(columns.items()):
            if all(hasattr(x, "shape") and x.shape[:1] == t.shape for x, t in zip(column, times, strict=True)):
                batch[key] = _pad([torch.as_tensor(x) for x in columns.pop(key)], f"{path}[{key!r}]")
    return batch | {key: _collate(column, f"{path}[{key!r}]") for key, column in columns.items()}


def _streams(values: Sequence[Any], path: str) -> Stream:
    for value in values:
        if value is not None and (not isinstance(value, Stream) or len(value.features) != 1):
            came = value if isinstance(value, Stream) else type(value).__name__
            raise ValueError(f"{path} must be a Stream with a batch of 1, or None, in every sample, got {came}")
    first = next(value for value in values if value is not None)
    features = _pad([first.features[0, :0] if s is None else s.features[0] for s in values], f"features of {path}")
    mask = _pad([first.present[0, :0] if s is None else s.present[0] for s in values], f"mask of {path}")
    if all(s is None or (s.rate is not None and s.rate == first.rate) for s in values):
        starts = [first.start if s is None else s.start for s in values]
        if not any(isinstance(start, Tensor) or start != first.start for start in starts):
            return Stream(features, rate=first.rate, start=first.start, mask=mask)
        starts = [s if isinstance(s, Tensor) else first.times.new_tensor(s) for s in starts]
        start = _pad([start.reshape(1) for start in starts], f"start of {path}")[:, 0]
        return Stream(features, rate=first.rate, start=start, mask=mask)
    # Times from a float32 start stay float32, so that the module can still tell what they have lost.
    stamps = [(first if s is None else s)._stamps(path) for s in values]
    times = [
        part.times.flatten()[: 0 if s is None else None].to(part.stored_as)
        for s, part in zip(values, stamps, strict=True)
    ]
    return Stream(features, _pad(times, f"times of {path}"), mask=mask)


def _pad(tensors: Sequence[Any], name: str) -> Tensor:
    # Padding would cast all to the first one's dtype, which could round a clock.
    if len(kinds := {f"{tensor.dtype} {['L', *tensor.shape[1:]]}" for tensor in tensors}) > 1:
        raise ValueError(f"{name} must have one dtype and width in all samples, got {' and '.join(sorted(kinds))}")
    return pad_sequence(list(tensors), batch_first=True)
