"""One recording in live fusion: what waits, what is settled, and what is remembered."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmfuse import mismatch
from mmfuse.checks import is_number
from mmfuse.clock import Rounding, Stamps, align, clock_device
from mmfuse.dates import Duration, Moment, as_length, check_kinds, kinds_of, nanoseconds
from mmfuse.fusion import JointFusion
from mmfuse.inputs import Queries, check_dates, check_names, check_streams, read_queries
from mmfuse.live.arrivals import Arrivals
from mmfuse.live.step import Memory, Rows, Work, step
from mmfuse.stream import Stream, given_streams

FORMAT = 1


class LiveResult(NamedTuple):
    """What one step of :class:`LiveFusion` gives."""

    #: The queries that are now answered, ``[Q]``, in time order. There may be none. Datetimes are int64 nanoseconds.
    times: Tensor
    #: ``[1, Q, dim]``.
    fused: Tensor
    #: By stream, the times of the tokens in this step that came too late to be used.
    late: dict[str, Tensor]
    #: The times of the queries in this step that came after a later one had been answered.
    late_queries: Tensor


@dataclasses.dataclass
class _State:
    """All that a recording has left behind. Times are float64 from ``origin``, unless they are the caller's."""

    arrivals: Arrivals
    timeless: Rows  # these three wait to pass through the layers
    tokens: Rows
    queries: Rows
    memory: Memory
    asked: Tensor  # the queries' times on the caller's clock, like the next three
    late_queries: Tensor
    late: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    told: dict[str, float] = dataclasses.field(default_factory=dict)
    origin: Tensor | None = None
    rounding: Rounding = Rounding(0.0, 0.0)  # noqa: RUF009
    closed: float = -math.inf  # tokens up to here have been used
    #: By each clock that has been seen, the names of its dtype and of its kind of datetimes.
    clocks: dict[str, tuple[str, str | None]] = dataclasses.field(default_factory=dict)


class LiveFusion:
    """Run a :class:`JointFusion` with ``window=(past, 0)`` on one recording's chunks as they arrive.

    A query is answered ``max_delay`` after its time, or sooner if no earlier token can still be on its way. The answer
    equals the offline result on the accepted tokens, so a token at or before an answered query is too late: it is
    reported and not used. Only each layer's keys and values of the last ``past`` are kept, with the tokens that wait.

    Args:
        fusion: in eval mode. It is shared, not copied.
        max_delay: how long a query waits for tokens that lag or come out of order, in the timestamps' unit or as a
            duration. Time goes by the tokens, unless a step gives ``now``.
        in_order: promise that each stream's chunks come in time order, so that a query is answered as soon as every
            stream has reached it. An endless ``max_delay`` implies this. A stream with a ``rate`` needs no promise, as
            its gaps show what is missing.

    Example:
        >>> fusion = JointFusion({"audio": 8, "imu": 6}, time_unit=0.04, window=(2.0, 0)).eval()
        >>> live = LiveFusion(fusion, max_delay=0.5)
        >>> live.push({"audio": Stream(torch.randn(1, 20, 8), rate=100)}, torch.tensor([0.0, 0.1])).times
        tensor([])
        >>> live.push({"imu": Stream(torch.randn(1, 4, 6), rate=50)}).times  # the IMU has reached 0.06
        tensor([0.])
    """

    def __init__(self, fusion: JointFusion, *, max_delay: float | Duration, in_order: bool = False) -> None:
        if fusion.window is None or fusion.window[1] != 0 or fusion.window[0] == math.inf:
            raise ValueError(f"live fusion needs a module with window=(past, 0) and a finite past, got {fusion.window}")
        delay = as_length("max_delay", max_delay, fusion._dated)
        if not is_number(delay) or not delay >= 0:
            raise ValueError(f"max_delay must be a number from 0 up, got {max_delay!r}")
        self.fusion, self.max_delay, self._past = fusion, float(delay), fusion.window[0]
        self.in_order = bool(in_order) or delay == math.inf
        self.reset()

    def reset(self) -> None:
        """Forget the recording, and be ready for another."""
        fusion, no_times = self.fusion, torch.empty(0, dtype=torch.float64)
        waiting = Rows(fusion.query.detach().new_empty(0, fusion.dim), no_times)
        kept = Rows(waiting.values.new_empty(0, len(fusion.layers) * 2 * fusion.dim), no_times)
        leap = self._past + (self.max_delay if self.max_delay < math.inf else 0)
        arrivals = Arrivals(self.max_delay, self.in_order, leap, dict.fromkeys(fusion.streams, -math.inf))
        # Until a query shows its dtype, int64: it changes no other when results are joined.
        self._state = _State(arrivals, waiting, waiting, waiting, Memory(kept, kept), no_times.long(), no_times.long())

    def push(
        self,
        streams: Mapping[str, Stream | None],
        query_times: Any = None,
        *,
        query_features: Tensor | None = None,
        now: float | Moment | None = None,
        reached: Mapping[str, float | Moment] | None = None,
    ) -> LiveResult:
        """Take new tokens and queries, and answer the queries that are due. A refused call changes nothing.

        Args:
            streams: new chunks by name, each with a batch of 1 and its own ``times`` or ``start``; there may be none.
                A timeless stream comes once, before the first answer.
            query_times: ``[Q]``, new times to answer. If they lie ahead of the streams, they wait: see
                :meth:`forecast` for an answer at once.
            query_features: ``[1, Q, query_dim]`` or ``[1, query_dim]``, if the module takes them.
            now: the present time, so that ``max_delay`` runs out even if every stream has stalled.
            reached: for streams with nothing to send, the time up to which no token will come.
        """
        self.add(streams, query_times, query_features=query_features, now=now, reached=reached)
        return self.answer([self])[0]

    @torch.no_grad()
    def add(
        self,
        streams: Mapping[str, Stream | None],
        query_times: Any = None,
        *,
        query_features: Tensor | None = None,
        now: float | Moment | None = None,
        reached: Mapping[str, float | Moment] | None = None,
    ) -> None:
        """Take what :meth:`push` takes, but leave the answering to :meth:`answer`."""
        fusion, state, given = self.fusion, self._state, given_streams(streams)
        queries = self._read(given, query_times, query_features)
        check_names(reached or {}, fusion.streams, "reached")
        instants = {f"reached[{name!r}]": time for name, time in (reached or {}).items()}
        instants |= {} if now is None else {"now": now}
        moments = {name: self._instant(name, time) for name, time in instants.items()}
        told, present = {name: moments[f"reached[{name!r}]"] for name in reached or {}}, moments.get("now")
        kinds = check_dates(given, queries, fusion._dated) | kinds_of(instants)
        timed = {name: stream for name, stream in given.items() if not stream.timeless}
        timeless = {name: _present_features(stream) for name, stream in given.items() if stream.timeless}
        for name, features in timeless.items():
            if len(features) and (state.closed > -math.inf or state.told.get(name) == math.inf):
                raise ValueError(f'stream "{name}" is timeless, so it can come only once, and before the first answer')
        stamps = [_present(stream._stamps(f'stream "{name}"')) for name, stream in timed.items()]
        stamps.append(_present(queries.stamps()))
        *clocks, query_clock = self._start_clock(stamps, kinds, present)

        for name, features in timeless.items():
            state.timeless = state.timeless.then(
                Rows(fusion._embed(name, features), torch.zeros(len(features)).double())
            )
            told |= {name: math.inf} if len(features) else {}
        for (name, stream), part, times in zip(timed.items(), stamps, clocks, strict=False):
            tokens, late = self._usable(Rows(fusion._embed(name, _present_features(stream)), times))
            state.tokens = state.tokens.then(tokens)
            if late is not None:
                state.late[name] = _joined(state.late.get(name), part.times[late])
            if stream.rate is not None:
                state.arrivals.steps[name] = 1 / stream.rate
        if len(query_clock):
            asked = stamps[-1].times
            new, late = self._usable(Rows(fusion._embed(None, _present_features(queries)[None])[0], query_clock))
            state.queries, state.asked = (
                state.queries.then(new),
                _joined(state.asked, asked if late is None else asked[~late]),
            )
            state.late_queries = _joined(state.late_queries, asked[:0] if late is None else asked[late])

        state.told |= {name: max(time, state.told.get(name, time)) for name, time in told.items()}
        if state.origin is not None:
            chunks = {name: times.tolist() for name, times in zip(timed, clocks, strict=False)}
            self._trust_queries(chunks)
            zero = -state.origin.item()
            state.arrivals.note(chunks, self._told(), None if present is None else present + zero, zero)

    @staticmethod
    def answer(sessions: Iterable["LiveFusion"]) -> list[LiveResult]:
        """Answer what is due in several recordings on one module, in one batch. Feed them with :meth:`add`."""
        sessions = list(sessions)
        if len({id(session.fusion) for session in sessions}) > 1 or len(set(sessions)) < len(sessions):
            raise ValueError("the sessions of one batch must share one module, and each may stand in it only once")
        return _answer(sessions, [session._state.arrivals.due(session._told()) for session in sessions])

    def flush(self) -> LiveResult:
        """Answer every waiting query with the tokens at hand, as at the end of a recording."""
        return _answer([self], [math.inf])[0]

    @torch.no_grad()
    def forecast(self, query_times: Any, *, query_features: Tensor | None = None) -> Tensor:
        """Answer queries at once from the tokens that have come, however far ahead they lie, and forget them again.

        Returns:
            ``[1, Q, dim]`` in the order asked: the offline result on those tokens and the queries answered so far.
        """
        fusion, state = self.fusion, self._state
        queries = self._read({}, query_times, query_features)
        if queries.mask is not None:
            raise ValueError("the query_times of a forecast may not be NaT")
        (times,) = self._start_clock([_present(queries.stamps())], check_dates({}, queries, fusion._dated))
        if len(times) == 0:
            return state.tokens.values.new_empty(1, 0, fusion.dim)
        if times.min() <= state.closed:
            raise ValueError("a forecast must lie after all that is settled: the last answer, and max_delay ago")

        # Tokens that nothing can precede any more pass through the layers for good, so that none pile up.
        first_query = state.rounding.shifted(torch.cat((times, state.queries.times)).min(), 0, -1)
        ends = state.rounding.shifted(state.tokens.times, 0, 1)
        settled = (ends < first_query) & (ends < state.arrivals.due(self._told()))
        if settled.any():
            work, closed = self._work(float(state.tokens.times[settled].max()))
            if closed < first_query:
                self._settle(closed, step(fusion, [work])[0][1])
        asked = Rows(fusion._embed(None, queries.features)[0], times)
        return step(fusion, [Work(state.timeless, state.tokens, asked, state.memory, state.rounding)])[0][0]

    def state_dict(self) -> dict[str, Any]:
        """Return the recording's state without the model: tensors and plain values, for ``torch.save``."""
        state = {name: _plain(value) for name, value in vars(self._state).items()}
        return {"format": FORMAT, "settings": self.fusion.get_extra_state(), "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from :meth:`state_dict`. The module must have the weights that it had then."""
        if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
            raise ValueError(f"this is not the state of a LiveFusion in format {FORMAT}")
        fusion, state = self.fusion, deepcopy(saved["state"])
        fusion.set_extra_state(saved["settings"])

        def rows(values: Tensor, times: Tensor) -> Rows:
            return Rows(values.to(fusion.query.device), times.cpu())

        state |= {name: rows(*state[name]) for name in ("timeless", "tokens", "queries")}
        state["memory"] = Memory(*(rows(*part) for part in state["memory"]))
        own = self._state.arrivals
        if state["arrivals"]["complete"].keys() != own.complete.keys() or (
            state["memory"].timed.values.shape[1] != self._state.memory.timed.values.shape[1]
        ):
            raise ValueError("this state was saved with a module of other streams, another dim or another depth")
        waiting = {"max_delay": own.max_delay, "in_order": own.in_order, "leap": own.leap}
        state |= {"arrivals": Arrivals(**state["arrivals"] | waiting), "rounding": Rounding(*state["rounding"])}
        self._state = _State(**state)

    def _read(self, given: dict[str, Stream], times: Any, features: Tensor | None) -> Queries:
        fusion, width = self.fusion, self.fusion.query_dim or 0
        if fusion.training:
            raise ValueError("live fusion needs a module in eval mode; call fusion.eval()")
        check_streams(given, fusion.streams, fusion.query.device)
        if times is None:
            if features is not None:
                raise ValueError("query_features need query_times in live fusion")
            times, width = self._state.asked[:0].to(clock_device(fusion.query.device)), 0
        queries = read_queries(given, times, None, features, width, fusion.query)
        if len(queries.features) != 1:
            raise ValueError(
                "live fusion takes a batch of 1; give each recording a LiveFusion, and answer them together"
            )
        return queries

    def _instant(self, name: str, time: Any) -> float:
        if isinstance(time, Moment) and self.fusion._dated:
            return nanoseconds(name, time)
        number: float = time.item() if hasattr(time, "item") and math.prod(time.shape) == 1 else time
        # Floats cannot hold nanoseconds, so on such a clock they are some other unit.
        misfit = isinstance(time, Moment) or (
            self.fusion._dated and isinstance(number, float) and abs(number) < math.inf
        )
        if misfit or not is_number(number) or math.isnan(number):
            raise ValueError(f"{name} must be a time on the streams' clock, got {time!r}")
        return number

    def _start_clock(self, stamps: list[Stamps], kinds: dict[str, str], now: float | None = None) -> list[Tensor]:
        """Check new times against the earlier ones, and return them from the origin. This is a call's last check."""
        fusion, state = self.fusion, self._state
        kinds = {name: kind for name, (_, kind) in state.clocks.items() if kind is not None} | kinds
        check_kinds(kinds)
        filled = [part for part in stamps if len(part.times)]
        if not filled:
            return [part.times.double() for part in stamps]
        origin = filled[0].times[:1] if state.origin is None else state.origin
        origin = origin.to(torch.float64 if origin.is_floating_point() else torch.int64, copy=True)
        earlier = [
            Stamps(f"earlier {name}", origin, None, getattr(torch, dtype))
            for dtype, name in {dtype: name for name, (dtype, _) in state.clocks.items()}.items()
            if all(getattr(torch, dtype) != part.stored_as for part in filled)
        ]
        _, rounding = align(earlier + filled, 1 / fusion.time_unit, causal=True)  # for its checks
        clocks = [(part.times.to(origin.dtype) - origin).double() for part in stamps]
        named = {part.name: clock for part, clock in zip(stamps, clocks, strict=True) if len(clock)}
        types = {part.name: part.stored_as for part in filled}
        if now is not None and "now" not in state.clocks:
            named["now"], types["now"] = clocks[0].new_tensor([now - origin.item()]), filled[0].stored_as
        newcomers = {name: times for name, times in named.items() if name not in state.clocks}
        if fusion.check_clocks and newcomers:
            self._check_newcomers(newcomers, origin.item(), next(iter(kinds.values()), None))

        state.origin = origin
        state.clocks |= {name: (str(dtype).removeprefix("torch."), kinds.get(name)) for name, dtype in types.items()}
        state.rounding = Rounding(max(state.rounding.slack, float(rounding.slack)), origin.item(), rounding.lead)
        return clocks

    def _check_newcomers(self, parts: dict[str, Tensor], origin: float, kind: str | None) -> None:
        """Compare the first times of a stream or of the queries with the rest. Later ones may be glitches."""
        state = self._state
        so_far = torch.cat((state.memory.timed.times, state.tokens.times, state.queries.times))
        if len(so_far):
            parts["the times so far"] = so_far
        first = min(float(times.min()) for times in parts.values())
        aligned = {name: (times - first)[None] for name, times in parts.items()}
        mismatch.check_one_clock(aligned, origin + first, self.fusion.time_unit, kind)

    def _trust_queries(self, chunks: dict[str, list[float]]) -> None:
        """Let waiting queries vouch for the time, should the very first tokens lie far beyond them."""
        arrivals, asked = self._state.arrivals, self._state.queries.times
        if arrivals.trusted == -math.inf and len(asked) and any(chunks.values()):
            first, last_asked = min(min(times) for times in chunks.values() if times), float(asked.max())
            if first > last_asked + mismatch.FAR * self.fusion.time_unit:
                arrivals.trusted = float(asked.min()) - arrivals.leap

    def _told(self) -> dict[str, float]:
        origin = 0 if self._state.origin is None else self._state.origin.item()
        return {name: time - origin for name, time in self._state.told.items()}

    def _usable(self, rows: Rows) -> tuple[Rows, Tensor | None]:
        """Return the rows that are not too late, and which ones are, if any."""
        late = rows.times <= self._state.closed
        return (rows.where(~late), late) if late.any() else (rows, None)

    def _work(self, latest: float) -> tuple[Work, float]:
        """Return all that waits up to ``latest``, and the time that is then closed."""
        state = self._state
        # Times that differ by rounding alone see each other, so they are settled together.
        waiting = torch.cat((state.tokens.times, state.queries.times))
        closed, last = -math.inf, waiting.new_tensor(latest)
        while (end := float(state.rounding.shifted(last, 0, 1))) > closed:
            closed, last = end, waiting[waiting <= end].max()
        tokens, queries = (rows.where(rows.times <= closed) for rows in (state.tokens, state.queries))
        return Work(state.timeless, tokens, queries, state.memory, state.rounding), closed

    def _settle(self, closed: float, memory: Memory) -> Tensor:
        """Drop what has been used or is out of reach, and return the times of the queries among it."""
        state, answered = self._state, self._state.queries.times <= closed
        oldest = state.rounding.shifted(state.queries.times.new_tensor(closed), -self._past, -1)
        oldest = state.rounding.shifted(oldest, 0, -1)  # `closed` lies a rounding beyond the last token
        state.memory, state.closed = memory._replace(timed=memory.timed.where(memory.timed.times >= oldest)), closed
        state.tokens, state.queries = state.tokens.where(state.tokens.times > closed), state.queries.where(~answered)
        state.timeless = Rows(*(column[:0].clone() for column in state.timeless))
        times, state.asked = state.asked[answered], state.asked[~answered]
        return times


@torch.no_grad()
def _answer(sessions: list[LiveFusion], dues: list[float]) -> list[LiveResult]:
    works = {}
    for session, due in zip(sessions, dues, strict=True):
        state = session._state
        ready = state.rounding.shifted(state.queries.times, 0, -1) <= due
        if ready.any():
            works[session] = session._work(float(state.queries.times[ready].max()))
    steps = step(sessions[0].fusion, [work for work, _ in works.values()]) if works else []
    done = dict(zip(works, steps, strict=True))

    results = []
    for session in sessions:
        state = session._state
        times, fused = state.asked[:0], state.tokens.values.new_empty(1, 0, session.fusion.dim)
        if session in done:
            fused, memory = done[session]
            times, order = session._settle(works[session][1], memory).sort(stable=True)
            fused = fused[:, order.to(fused.device)]
        results.append(LiveResult(times, fused, state.late, state.late_queries))
        state.late, state.late_queries = {}, state.late_queries[:0]
    if any(result.late or len(result.late_queries) for result in results):
        warnings.warn("some input came too late to be used; see the result's late and late_queries", stacklevel=5)
    return results


def _present(part: Stamps) -> Stamps:
    """The times of the present tokens alone, ``[L]`` on the CPU."""
    times = part.times.flatten().cpu()
    return part._replace(times=times if part.mask is None else times[part.mask.cpu()[0].expand(len(times))], mask=None)


def _present_features(source: Stream | Queries) -> Tensor:
    features = source.features[0]
    return features if source.mask is None else features[source.mask[0].expand(len(features))]


def _joined(earlier: Tensor | None, later: Tensor) -> Tensor:
    # A copy in any case: the caller may fill the same tensor again.
    return later.clone() if earlier is None or not len(earlier) else torch.cat((earlier, later))


def _plain(value: Any) -> Any:
    """Copy a part of the state into types that ``torch.load`` takes without running a pickle."""
    if isinstance(value, Arrivals):
        return dataclasses.asdict(value)
    return tuple(_plain(item) for item in value) if isinstance(value, tuple) else deepcopy(value)
