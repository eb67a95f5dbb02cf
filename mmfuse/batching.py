"""Pad ragged samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from mmfuse.dates import as_times, check_kinds
from mmfuse.moving import CountedMask, ExactTimes
from mmfuse.stream import Stream

IGNORED = -100  # the label that torch's losses and transformers leave out


def collate(samples: Sequence[Any]) -> Any:
    """Batch samples that hold streams of different lengths, some of them absent. Use it as a ``collate_fn``.

    Samples may be dicts, tuples or lists, nested at will:

    - Streams, each with a batch of 1, are padded and masked. Where a sample lacks one or has None, it is absent.
    - In a dict with ``"query_times"``, ``[Q]``, those are padded and a ``"query_mask"`` is added. Other tensors of
      that dict with one row for each query, such as ``"query_features"`` and labels, are padded too: signed
      integers with -100, which torch's losses ignore, and all else with zeros. Without query times,
      ``"query_features"`` of ``[Q, C]`` beside ``"streams"`` are padded in the same way.
    - Anything else is stacked by torch's ``default_collate``.

    Masks remember their counts as they move to a GPU, so that the module skips padding there without a wait. Query
    times refuse half precision, so that a trainer may cast the whole batch.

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
    keys = dict.fromkeys(key for sample in samples for key in sample)
    columns: dict[Any, list[Any]] = {key: [sample.get(key) for sample in samples] for key in keys}
    batch = {}
    if "query_times" in columns:
        batch = _queries(columns, path)
    elif "streams" in columns and "query_mask" not in columns:
        batch = _queries_without_times(columns, path)
    return batch | {key: _collate(column, f"{path}[{key!r}]") for key, column in columns.items()}


def _queries(columns: dict[Any, list[Any]], path: str) -> dict[Any, Tensor]:
    """Pad the query times and all that has one row for each, and take those out of ``columns``."""
    name = f'{path}["query_times"]'
    clocks = [as_times(name, value, torch.device("cpu")) for value in columns.pop("query_times")]
    times = [clock.values for clock in clocks]
    if not all(isinstance(value, Tensor) and value.ndim == 1 for value in times):
        raise ValueError(f"{name} must be a tensor or an array [Q] in every sample")
    kinds = {f"{name} of sample {index}": clock.kind for index, clock in enumerate(clocks)}
    streams = [leaf for leaf in tree_leaves(columns, lambda x: isinstance(x, Stream)) if isinstance(leaf, Stream)]
    check_kinds(kinds | {f"the times of {stream}": stream._kind for stream in streams if stream._kind})

    masks = []
    for clock, mask in zip(clocks, columns.pop("query_mask", [None] * len(times)), strict=True):
        mask = torch.ones_like(clock.values, dtype=torch.bool) if mask is None else torch.as_tensor(mask)
        masks.append(mask if clock.known is None else mask & clock.known)
    return {"query_times": ExactTimes(_pad(times, name))} | _by_query(columns, masks, path)


def _queries_without_times(columns: dict[Any, list[Any]], path: str) -> dict[Any, Tensor]:
    features = columns.get("query_features", [None])
    if all(getattr(x, "ndim", 0) == 2 for x in features):
        return _by_query(columns, [torch.ones(len(x), dtype=torch.bool) for x in features], path)
    if features[0] is None and not any(leaf is not None for leaf in tree_leaves(columns["streams"])):
        # Nothing else would tell the module the size of the batch.
        return {"query_mask": torch.ones(len(columns["streams"]), 1, dtype=torch.bool)}
    return {}


def _by_query(columns: dict[Any, list[Any]], masks: list[Tensor], path: str) -> dict[Any, Tensor]:
    batch: dict[Any, Tensor] = {"query_mask": CountedMask(_pad(masks, f"{path} masks"))}
    if "query_features" in columns:  # they may have a batch of 1, as the module takes them
        columns["query_features"] = [x[0] if getattr(x, "ndim", 0) == 3 else x for x in columns["query_features"]]
    for key, column in list(columns.items()):
        if all(hasattr(x, "shape") and x.shape[:1] == mask.shape for x, mask in zip(column, masks, strict=True)):
            rows = [x if isinstance(x, Tensor) else torch.tensor(np.array(x)) for x in columns.pop(key)]
            signed = rows[0].dtype.is_signed and not (rows[0].is_floating_point() or rows[0].is_complex())
            batch[key] = _pad(rows, f"{path}[{key!r}]", IGNORED if signed else 0)
    return batch


def _streams(values: Sequence[Any], path: str) -> Stream:
    for value in values:
        if value is not None and (not isinstance(value, Stream) or len(value.features) != 1):
            came = value if isinstance(value, Stream) else type(value).__name__
            raise ValueError(f"{path} must be a Stream with a batch of 1, or None, in every sample, got {came}")
    given = [value for value in values if value is not None]
    first = given[0]
    if any(stream.timeless != first.timeless for stream in given):
        raise ValueError(f"{path} is timeless in some samples and has times in others")
    check_kinds({f"the times of {path} in one sample ({index})": stream._kind for index, stream in enumerate(given)})

    features = _pad([first.features[0, :0] if s is None else s.features[0] for s in values], f"features of {path}")
    mask = _pad([first.present[0, :0] if s is None else s.present[0] for s in values], f"mask of {path}")
    batch = Stream(features, mask=CountedMask(mask), **_clock(values, first, path))
    batch._kind = next((stream._kind for stream in given if stream._kind is not None), None)
    return batch


def _clock(values: Sequence[Stream | None], first: Stream, path: str) -> dict[str, Any]:
    """Return the arguments that give the padded stream its times."""
    if first.timeless:
        return {"timeless": True}
    if all(s is None or (s.rate is not None and s.rate == first.rate) for s in values):
        starts = [first.start if s is None else s.start for s in values]
        if not any(isinstance(start, Tensor) or start != first.start for start in starts):
            return {"rate": first.rate, "start": first.start}
        starts = [s if isinstance(s, Tensor) else first.times.new_tensor(s) for s in starts]
        return {"rate": first.rate, "start": _pad([start.reshape(1) for start in starts], f"start of {path}")[:, 0]}
    # Times from a float32 start stay float32, so that the module can still tell what they have lost.
    stamps = [(first if s is None else s)._stamps(path) for s in values]
    times = [
        part.times.flatten()[: 0 if s is None else None].to(part.stored_as)
        for s, part in zip(values, stamps, strict=True)
    ]
    return {"times": ExactTimes(_pad(times, f"times of {path}"))}


def _pad(tensors: Sequence[Any], name: str, value: int = 0) -> Tensor:
    # Padding would cast all to the first one's dtype, which could round a clock.
    if len(kinds := {f"{tensor.dtype} {['L', *tensor.shape[1:]]}" for tensor in tensors}) > 1:
        raise ValueError(f"{name} must have one dtype and width in all samples, got {' and '.join(sorted(kinds))}")
    return pad_sequence(list(tensors), batch_first=True, padding_value=value)
