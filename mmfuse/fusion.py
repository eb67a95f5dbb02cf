"""Fuse any set of streams into one vector for each query time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmfuse.attention import compute_dtype
from mmfuse.backends import Attend, Plan, check_backend
from mmfuse.checks import (
    HALF,
    check_count,
    check_device,
    check_fraction,
    check_mask,
    check_positive,
    check_shape,
    check_window,
    exporting_onnx,
    require,
)
from mmfuse.clock import Rounding, Stamps, align, check_times, clock_device
from mmfuse.dropout import ModalityDropout
from mmfuse.layers import FusionLayer, StreamInput
from mmfuse.stream import Stream, given_streams
from mmfuse.timeline import Window, invert, take
from mmfuse.timing import alibi_slopes, rope_frequencies, wide

# A stream that starts at 0 by default, and ends this many time units from the nearest query, is on another clock.
_FAR = 256


class _Sequence(NamedTuple):
    tokens: Tensor  # [B, N, dim], in time order if the back end sorts
    order: Tensor | None  # each token's place before sorting: streams as declared, then queries
    body: Attend  # attention among all tokens
    last: Attend  # attention from the queries alone
    rows: Tensor  # [B or 1, Q]: where the queries lie


class JointFusion(nn.Module):
    """Joint self-attention over the tokens of all streams and one query token for each time asked about.

    Each token gets its stream's type embedding. Queries are copies of one learned vector and have no type. Time
    enters through RoPE and an ALiBi bias, as in :func:`joint_attention`.

    Args:
        streams: the width of each stream's features, by name. A width other than ``dim`` gets a linear projection.
        time_unit: the step that matters, in the timestamps' own unit: 0.04 for video timed in seconds.
        dim: the width of tokens and of the result.
        depth: the number of pre-norm Transformer layers.
        heads: the number of attention heads.
        ffn_dim: the width of the feed-forward networks; by default ``4 * dim``.
        dropout: on the residual branches.
        modality_dropout: the chance of hiding a stream in training: a number, a dict by name, or a
            :class:`ModalityDropout`.
        slopes: one for each head, per unit of time; by default :func:`alibi_slopes`.
        learn_slopes: train the slopes, as the parameter ``log_slopes = log(slopes * time_unit)``.
        rope_base: see :func:`rope_frequencies`; None for no RoPE.
        window: ``(past, future)``: how far a token sees in each layer.
        backend: see :func:`resolve_backend`.
        checkpoint: keep only each layer's input for the backward pass, and compute the rest again.

    Example:
        >>> fusion = JointFusion({"audio": 80, "video": 512, "imu": 6}, time_unit=0.04)
        >>> audio, imu = Stream(torch.randn(2, 200, 80), rate=100), Stream(torch.randn(2, 20, 6), rate=10)
        >>> fusion({"audio": audio, "imu": imu}, query_times=torch.arange(50) / 25).shape  # the video is absent
        torch.Size([2, 50, 256])
    """

    def __init__(
        self,
        streams: Mapping[str, int],
        *,
        time_unit: float,
        dim: int = 256,
        depth: int = 4,
        heads: int = 4,
        ffn_dim: int | None = None,
        dropout: float = 0.0,
        modality_dropout: float | Mapping[str, float] | ModalityDropout | None = None,
        slopes: Tensor | Sequence[float] | None = None,
        learn_slopes: bool = False,
        rope_base: float | None = 10000,
        window: tuple[float, float] | None = None,
        backend: str = "auto",
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(streams, Mapping) or not streams or not all(isinstance(name, str) for name in streams):
            raise ValueError(f'streams must be a dict of names to widths, such as {{"audio": 80}}, got {streams!r}')
        for name, width in streams.items():
            check_count(f'width of stream "{name}"', width)
        ffn_dim = 4 * dim if ffn_dim is None else ffn_dim
        for name, count in (("dim", dim), ("depth", depth), ("heads", heads), ("ffn_dim", ffn_dim)):
            check_count(name, count)
        if dim % heads:
            raise ValueError(f"dim must be a multiple of heads, got dim={dim} and heads={heads}")
        check_positive("time_unit", time_unit)
        check_fraction("dropout", dropout)
        check_window(window)
        check_backend(backend)
        self.streams, self.checkpoint = dict(streams), checkpoint
        self.time_unit, self.dim, self.heads, self.backend = float(time_unit), int(dim), int(heads), backend
        self.window = None if window is None else (float(window[0]), float(window[1]))

        if modality_dropout is not None and not isinstance(modality_dropout, ModalityDropout):
            modality_dropout = ModalityDropout(modality_dropout)
        if modality_dropout is not None and isinstance(modality_dropout.p, dict):
            self._check_names(modality_dropout.p, "modality_dropout")
        self.modality_dropout = modality_dropout
        self.inputs = nn.ModuleDict({_key(name): StreamInput(width, dim) for name, width in streams.items()})
        self.query = nn.Parameter(torch.randn(dim) * 0.02)
        self.layers = nn.ModuleList(FusionLayer(dim, heads, ffn_dim, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(dim)

        # Plain attributes, since buffers would be rounded when the module is cast.
        with torch.device("cpu"):
            self.frequencies = None if rope_base is None else rope_frequencies(dim // heads, time_unit, rope_base)
            self._slopes = _initial_slopes(slopes, heads, time_unit, learn_slopes)
        self.log_slopes = None
        if learn_slopes:
            self.log_slopes = nn.Parameter(
                (self._slopes * time_unit).log().to(self.query.device, wide(self.query.dtype))
            )
        self._place_constants()

    @property
    def slopes(self) -> Tensor:
        """The slopes in use, ``[heads]``, per unit of time."""
        return self._slopes if self.log_slopes is None else self.log_slopes.exp() / self.time_unit

    def forward(
        self, streams: Mapping[str, Stream | None], query_times: Tensor, query_mask: Tensor | None = None
    ) -> Tensor:
        """Fuse the streams at the query times.

        Args:
            streams: by name. A stream that is left out, None or wholly masked is absent.
            query_times: ``[B, Q]`` or ``[Q]``, on the streams' clock.
            query_mask: ``[B, Q]``, True where a query is present.

        Returns:
            ``[B, Q, dim]``; zeros for absent queries.
        """
        given = given_streams(streams)
        if self.modality_dropout is not None and self.training:
            given = self.modality_dropout(given)
        tokens, _, body, last, rows = self._arrange(given, query_times, query_mask)
        for layer in self.layers:
            # Nothing reads the other rows of the last layer.
            arguments = (tokens, last, rows) if layer is self.layers[-1] else (tokens, body)
            again = self.checkpoint and torch.is_grad_enabled()
            tokens = checkpoint(layer, *arguments, use_reentrant=False) if again else layer(*arguments)
        fused: Tensor = self.norm(tokens)
        return fused if query_mask is None else fused.where(query_mask[..., None], 0)

    def extra_repr(self) -> str:
        return f"streams={self.streams}, time_unit={self.time_unit}, window={self.window}, backend={self.backend!r}"

    def _arrange(self, given: dict[str, Stream], query_times: Tensor, query_mask: Tensor | None) -> "_Sequence":
        """Join all tokens and sort them by time, once for all layers."""
        batch = self._check_inputs(given, query_times, query_mask)
        for name, stream in given.items():
            self._check_start(name, stream, query_times, query_mask)
        stamps = [given[name]._stamps(f'stream "{name}"') for name in self.streams if name in given]
        stamps.append(Stamps("query_times", query_times, query_mask, query_times.dtype))
        clocks, rounding = align(stamps, 1 / self.time_unit)

        parts = []
        for name, width in self.streams.items():
            if name in given:
                parts.append(self._embed(name, given[name].features, given[name].mask))
            elif torch.is_grad_enabled() and not exporting_onnx():
                # No tokens, but the parameters join the graph, as DistributedDataParallel requires.
                parts.append(self._embed(name, self.query.new_zeros(batch, 0, width), None))
        count = query_times.shape[-1]
        tokens = torch.cat([*parts, self.query.expand(batch, count, -1)], dim=1)
        length = tokens.shape[1]

        masked = any(part.mask is not None for part in stamps)
        plan = self._plan(batch, length, length, rounding, masked)
        keys = plan.timeline(torch.cat(clocks, dim=1), masked)
        order, keys = keys.order, keys._replace(order=None)
        rows = torch.arange(length - count, length, device=tokens.device)[None]
        rows = rows if order is None else invert(order).index_select(1, rows[0])
        last = plan.attention(plan.timeline(clocks[-1], masked=query_mask is not None), keys)
        body = plan.attention(keys, keys) if len(self.layers) > 1 else last
        return _Sequence(take(tokens, order), order, body, last, rows)

    def _embed(self, name: str, features: Tensor, mask: Tensor | None) -> Tensor:
        tokens: Tensor = self.inputs[_key(name)](features, mask)
        return tokens

    def _plan(self, batch: int, queries: int, keys: int, rounding: Rounding, masked: bool) -> Plan:
        shape = (batch, self.heads, queries, keys, self.dim // self.heads)
        window = None if self.window is None else Window(*self.window, rounding)
        dtype, device = compute_dtype(self.query), self.query.device
        return Plan(self.backend, shape, dtype, device, self.slopes, self.frequencies, window, masked=masked)

    def _check_names(self, names: Mapping[str, object], where: str) -> None:
        for name in names:
            if name not in self.streams:
                raise ValueError(f'unknown stream "{name}" in {where}; expected any of {list(self.streams)}')

    def _check_inputs(self, given: dict[str, Stream], query_times: Tensor, query_mask: Tensor | None) -> int:
        """Return the batch size."""
        self._check_names(given, "the input")
        if not isinstance(query_times, Tensor) or query_times.ndim not in (1, 2):
            came = list(query_times.shape) if isinstance(query_times, Tensor) else type(query_times).__name__
            raise ValueError(f"query_times must be a tensor [B, Q] or [Q], got {came}")
        batched = [stream.features for stream in given.values()] + [query_mask, torch.atleast_2d(query_times)]
        batch, device = next(x.shape[0] for x in batched if isinstance(x, Tensor)), self.query.device
        for name, stream in given.items():
            features = stream.features
            check_shape(f'features of stream "{name}"', features, (*features.shape[:2], self.streams[name]))
            check_device(f'stream "{name}"', features, device)
            if compute_dtype(features) != compute_dtype(self.query):
                raise ValueError(
                    f'features of stream "{name}" must be {self.query.dtype} like the module, got {features.dtype}'
                )
        check_times("query_times", query_times, batch, query_times.shape[-1], device)
        check_mask("query_mask", query_mask, batch, query_times.shape[-1], device)
        return batch

    def _check_start(self, name: str, stream: Stream, query_times: Tensor, query_mask: Tensor | None) -> None:
        """Catch a forgotten ``start``: such a stream would be too far away to be heard, without any error."""
        if stream.rate is None or not (isinstance(stream.start, Tensor) or stream.start == 0):
            return
        if not query_times.is_floating_point() or query_times.shape[-1] == 0 or stream.features.shape[1] == 0:
            return
        reach = _FAR * self.time_unit
        far = (query_times < -reach) | (query_times > stream.features.shape[1] / stream.rate + reach)
        if query_mask is None:
            lost = far.all(-1)
        else:
            query_mask = query_mask.to(far.device)
            lost = (far | ~query_mask).all(-1) & query_mask.any(-1)
        if isinstance(stream.start, Tensor):  # as `collate` makes it
            lost = lost & (stream.start == 0).to(far.device)
        if stream.mask is not None:
            lost = lost & stream.mask.any(-1).to(far.device)
        require(
            ~lost,
            f'stream "{name}" starts at the default of 0, more than {_FAR} time units from every query; '
            "pass its start on the queries' clock, or its times if it really lies that far away",
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the module to its device, but never into half precision."""

        def guarded(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_slope = self.log_slopes is not None and (tensor is self.log_slopes or tensor is self.log_slopes.grad)
            return tensor.to(moved.device) if is_slope and moved.dtype in HALF else moved

        super()._apply(guarded, recurse)
        self._place_constants()
        return self

    def _place_constants(self) -> None:
        if not self.query.is_meta:
            device = clock_device(self.query.device)
            self._slopes = self._slopes.to(device)
            self.frequencies = None if self.frequencies is None else self.frequencies.to(device)


def _key(name: str) -> str:
    """A stream's name as a submodule's, which may hold no dot and shadow no method."""
    return "of_" + name.replace(".", "%2E")


def _initial_slopes(slopes: Tensor | Sequence[float] | None, heads: int, time_unit: float, learned: bool) -> Tensor:
    if slopes is None:
        return alibi_slopes(heads, time_unit, dtype=torch.float64)
    values = torch.as_tensor(slopes, dtype=torch.float64, device="cpu").detach().clone()
    check_shape(f"slopes for {heads} heads", values, (heads,))
    if not ((values > (0 if learned else -math.inf)) & (values < math.inf)).all():
        raise ValueError(f"slopes must be finite{', and above 0 to be learned' * learned}, got {values.tolist()}")
    return values
