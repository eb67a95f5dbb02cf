"""An encoded frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mmfuse.stream import Stream
from mmfuse.tables.columns import check_keys
from mmfuse.tables.history import Memory
from mmfuse.tables.times import NUMBERS


@dataclass(eq=False, repr=False)
class Rows:
    """What :meth:`Encoder.encode` returns: one row for each token or query."""

    #: The N rows that have a time. If rows were merged, it is the wide frame that they make.
    frame: pd.DataFrame
    #: ``[N, width]``, float32.
    features: Tensor
    #: ``[N]``: int64 nanoseconds for datetimes (in UTC) and timedeltas, float64 for numbers, and None without times.
    times: Tensor | None
    _columns: list[Any]  # those that the features are made of
    _keys: pd.DataFrame
    _filled: np.ndarray  # [N]: whether the row has any value
    _clock: str | None
    _memory: Memory | None

    def stream(self, key: Any = None) -> Stream:
        """Return the tokens of one group, with a batch of 1. A key is needed only if the rows are of several groups."""
        chosen = self._filled
        if key is not None:
            parts = key if isinstance(key, tuple) else (key,)
            if len(parts) != self._keys.shape[1]:
                raise ValueError(f"the key must have one value for each of {self._keys.columns.tolist()}, got {key!r}")
            check_keys(self._keys, pd.DataFrame([parts]), "the key is")
            chosen = chosen & (self._keys == list(parts)).all(axis=1).to_numpy()
        elif (self._keys.nunique() > 1).any():
            raise ValueError(f"the rows are of several {self._keys.columns.tolist()}; pass a key, or use Samples")
        return self._take(np.flatnonzero(chosen))

    def _take(self, places: np.ndarray) -> Stream:
        index = torch.from_numpy(places)
        if self.times is None:
            return Stream(self.features[index][None], timeless=True)
        stream = Stream(self.features[index][None], self.times[index])
        stream._kind = None if self._clock == NUMBERS else self._clock
        return stream

    def __len__(self) -> int:
        return len(self.frame)

    def __repr__(self) -> str:
        return f"Rows(features={list(self.features.shape)}, times={self._clock}, by={self._keys.columns.tolist()})"
