"""Fuse streams as they arrive."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.backends import Attend
from mmfuse.checks import is_number
from mmfuse.clock import Rounding, Stamps, align, clock_device
from mmfuse.fusion import JointFusion
from mmfuse.stream import Stream, given_streams


class LiveResult(NamedTuple):
    """What one step of :class:`LiveFusion` gives."""

    #: The queries that are now answered, ``[Q]``, in time order. There may be none.
    times: Tensor
    #: ``[1, Q, dim]``.
    fused: Tensor
    #: By stream, the times of the tokens in this step that came too late to be used.
    late: dict[str, Tensor]
    #: The times of the queries in this step that came after a later one had been answered.
    late_queries: Tensor


class LiveFusion:
    """Run a :class:`JointFusion` with ``window=(past, 0)`` on chunks of streams as they arrive.

    A query is answered once every stream has reached its time, or ``max_delay`` after it. The answer equals the offline
    result on the accepted tokens, so a token at or before an answered query is too late: it is reported and not used.
    Only each layer's keys and values of the last ``past`` are kept, with the tokens that wait for a query.

    Args:
        fusion: in eval mode. It is shared, not copied; use one ``LiveFusion`` for each recording.
        max_delay: how long a query waits for streams that lag, in the timestamps' unit. Time is the latest token's,
            unless a step gives ``now``.

    Example:
        >>> fusion = JointFusion({"audio": 8, "imu": 6}, time_unit=0.04, window=(2.0, 0)).eval()
        >>> live = LiveFusion(fusion, max_delay=0.5)
        >>> live.push({"audio": Stream(torch.randn(1, 20, 8), rate=100)}, torch.tensor([0.0, 0.1])).times
        tensor([])
        >>> live.push({"imu": Stream(torch.randn(1, 4, 6), rate=50)}).times  # the IMU has reached 0.06
        tensor([0.])
    """

    def __init__(self, fusion: JointFusion, *, max_delay: float) -> None:
        if fusion.window is None or fusion.window[1] != 0 or fusion.window[0] == math.inf:
            raise ValueError(f"live fusion needs a module with window=(past, 0) and a finite past, got {fusion.window}")
        if not is_number(max_delay) or not max_delay >= 0:
            raise ValueError(f"max_delay must be a number from 0 up, got {max_delay!r}")
        self.fusion, self.max_delay, self._past = fusion, max_delay, fusion.window[0]
        # Times are kept on the CPU, in float64 from the first one seen.
        self._origin: Tensor | None = None
        self._rounding = Rounding(0.0, 0.0)
        self._reached = dict.fromkeys(fusion.streams, -math.inf)
        self._closed = -math.inf  # tokens up to here have been used
        self._told: dict[str, float] = {}  # `reached`, on the caller's clock
        nothing = torch.empty(0, dtype=torch.float64)
        self._tokens, self._token_times = fusion.query.detach().new_empty(0, fusion.dim), nothing
        # As given (until then int64, which changes no other type when results are joined), and on our clock.
        self._queries, self._query_times = nothing.long(), nothing
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values by layer
        self._cache_times = nothing

    @torch.no_grad()
    def push(
        self,
        streams: Mapping[str, Stream | None],
        query_times: Tensor | None = None,
        *,
        now: float | None = None,
        reached: Mapping[str, float] | None = None,
    ) -> LiveResult:
        """Take new tokens and queries, and answer the queries that are due. A refused call changes nothing.

        Args:
            streams: new chunks by name, each with a batch of 1 and its own ``times`` or ``start``; there may be none.
            query_times: ``[Q]``, new times to answer. They may lie ahead of the streams.
            now: the present time, so that ``max_delay`` runs out even if every stream has stalled, and not early
                because one token has a wrong time.
            reached: for streams with nothing to send, the time up to which no token will come.
        """
        fusion, given, reached = self.fusion, given_streams(streams), dict(reached or {})
        if fusion.training:
            raise ValueError("live fusion needs a module in eval mode; call fusion.eval()")
        asked = self._queries[:0].to(clock_device(fusion.query.device)) if query_times is None else query_times
        if fusion._check_inputs(given, asked, None) != 1:
            raise ValueError("live fusion takes a batch of 1; use one LiveFusion for each recording")
        fusion._check_names(reached, "reached")
        reached = {name: _instant(f"reached[{name!r}]", time) for name, time in reached.items()}
        now = None if now is None else _instant("now", now)
        stamps = [stream._stamps(f'stream "{name}"') for name, stream in given.items()]
        stamps = [_present(part) for part in (*stamps, Stamps("query_times", asked, None, asked.dtype))]
        *clocks, query_clock = self._on_our_clock(stamps)

        late = {}
        for (name, stream), part, times in zip(given.items(), stamps, clocks, strict=False):
            usable = times > self._closed
            if not usable.all():
                late[name] = part.times[~usable]
            features = stream.features if stream.mask is None else stream.features[:, stream.present[0]]
            tokens = fusion._embed(name, features, None)[0, usable]
            self._tokens = torch.cat((self._tokens, tokens))
            self._token_times = torch.cat((self._token_times, times[usable]))
            if len(times):
                self._reached[name] = max(self._reached[name], float(times.max()))
        asked, usable = stamps[-1].times, query_clock > self._closed
        if len(asked):
            self._queries = torch.cat((self._queries, asked[usable])) if len(self._queries) else asked[usable]
            self._query_times = torch.cat((self._query_times, query_clock[usable]))
        if late or not usable.all():
            warnings.warn("some input came too late to be used; see the result's late and late_queries", stacklevel=3)

        self._told |= {name: max(time, self._told.get(name, time)) for name, time in reached.items()}
        return LiveResult(*self._answer(self._due(now)), late, asked[~usable])

    @torch.no_grad()
    def flush(self) -> LiveResult:
        """Answer every waiting query with the tokens at hand, as at the end of a recording."""
        times, fused = self._answer(math.inf)
        return LiveResult(times, fused, {}, times[:0])

    def _on_our_clock(self, stamps: list[Stamps]) -> list[Tensor]:
        filled = [part for part in stamps if len(part.times)]
        if not filled:
            return [part.times.double() for part in stamps]
        origin = filled[0].times[:1] if self._origin is None else self._origin
        earlier = [] if self._origin is None else [Stamps("earlier times", origin, None, origin.dtype)]
        _, rounding = align(earlier + filled, 1 / self.fusion.time_unit)  # for its checks
        dtype = torch.float64 if origin.is_floating_point() else torch.int64
        self._origin = origin.to(dtype, copy=True)
        self._rounding = Rounding(max(float(self._rounding.slack), float(rounding.slack)), self._origin.item())
        return [(part.times.to(dtype) - self._origin).double() for part in stamps]

    def _due(self, now: float | None) -> float:
        """The time up to which queries wait no longer."""
        origin = 0 if self._origin is None else self._origin.item()
        told = {name: time - origin for name, time in self._told.items()}
        slowest = min(max(time, told.get(name, time)) for name, time in self._reached.items())
        return max(slowest, (max(self._reached.values()) if now is None else now - origin) - self.max_delay)

    def _answer(self, due: float) -> tuple[Tensor, Tensor]:
        ready = self._rounding.shifted(self._query_times, 0, -1) <= due
        if not ready.any():
            return self._queries[:0], self._tokens.new_empty(1, 0, self.fusion.dim)
        # Times that differ by rounding alone see each other, so they are settled together.
        waiting = torch.cat((self._token_times, self._query_times))
        latest = self._query_times[ready].max()
        while (closed := float(self._rounding.shifted(latest, 0, 1))) > self._closed:
            self._closed, latest = closed, waiting[waiting <= closed].max()

        settled, answered = self._token_times <= self._closed, self._query_times <= self._closed
        query_times, order = self._query_times[answered].sort()
        tokens = torch.cat((self._tokens[settled], self.fusion.query.expand(len(order), -1)))
        fused = self._advance(tokens[None], torch.cat((self._token_times[settled], query_times)), len(order))
        times = self._queries[answered][order]
        self._tokens, self._token_times = self._tokens[~settled], self._token_times[~settled]
        self._queries, self._query_times = self._queries[~answered], self._query_times[~answered]
        return times, fused

    def _advance(self, tokens: Tensor, times: Tensor, count: int) -> Tensor:
        """Pass new tokens, of which the last ``count`` are queries, through the layers."""
        fusion, key_times = self.fusion, torch.cat((self._cache_times, times))
        start, device = float(key_times.min()), tokens.device
        rounding = Rounding(self._rounding.slack, self._rounding.origin + start)
        plan = fusion._plan(1, len(times), len(key_times), rounding, masked=False)
        keys, new, queries = (
            plan.timeline((part - start)[None].to(clock_device(device)), masked=False)
            for part in (key_times, times, times[-count:])
        )
        keep = key_times >= self._rounding.shifted(times.max(), -self._past, -1)
        kept, self._cache_times = keep.nonzero()[:, 0].to(device), key_times[keep]

        def cached(index: int, attend: Attend) -> Attend:
            def attend_with_cache(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                if index in self._cache:
                    k, v = (torch.cat(pair, dim=2) for pair in zip(self._cache[index], (k, v), strict=True))
                self._cache[index] = k.index_select(2, kept), v.index_select(2, kept)
                return attend(q, k, v)

            return attend_with_cache

        *earlier, final = fusion.layers
        body = plan.attention(new, keys)
        for index, layer in enumerate(earlier):
            tokens = layer(tokens, cached(index, body))
        rows = torch.arange(len(times) - count, len(times), device=device)[None]
        fused: Tensor = fusion.norm(final(tokens, cached(len(earlier), plan.attention(queries, keys)), rows))
        return fused


def _instant(name: str, time: float | Tensor) -> float:
    number: float = time.item() if isinstance(time, Tensor) and time.numel() == 1 else time  # type: ignore[assignment]
    if not is_number(number) or math.isnan(number):
        raise ValueError(f"{name} must be a time, got {time!r}")
    return number


def _present(part: Stamps) -> Stamps:
    """The times of the present tokens alone, ``[L]`` on the CPU."""
    times = part.times.flatten().cpu()
    return part._replace(times=times if part.mask is None else times[part.mask.cpu()[0].expand(len(times))], mask=None)
