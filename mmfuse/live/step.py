"""Pass the new tokens of one or more recordings through the layers, beside the keys and values of earlier ones."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mmfuse.clock import Rounding, clock_device
from mmfuse.fusion import JointFusion
from mmfuse.sequence import Sequence, Tokens


class Rows(NamedTuple):
    """Vectors with a time each."""

    values: Tensor  # [L, C]
    times: Tensor  # [L] float64, on the CPU; 0 for timeless tokens

    def where(self, keep: Tensor) -> "Rows":
        index = keep.nonzero()[:, 0]
        return Rows(self.values.index_select(0, index.to(self.values.device)), self.times[index])

    def then(self, *others: "Rows") -> "Rows":
        parts = [part for part in (self, *others) if len(part.times)] or [self]
        return parts[0] if len(parts) == 1 else Rows(*(torch.cat(column) for column in zip(*parts, strict=True)))


class Memory(NamedTuple):
    """Earlier tokens, each as the keys and values of all layers, ``[depth * 2 * dim]``."""

    timeless: Rows
    timed: Rows


class Work(NamedTuple):
    """One recording's part in a step."""

    timeless: Rows
    timed: Rows
    queries: Rows
    memory: Memory
    rounding: Rounding


def step(fusion: JointFusion, works: list[Work]) -> list[tuple[Tensor, Memory]]:
    """Return for each recording its answers, ``[1, Q, dim]``, and its memory with the new tokens in it."""
    device = clock_device(fusion.query.device)
    # Each recording gets a clock of its own that starts at its earliest token.
    starts = [float(torch.cat((w.memory.timed.times, w.timed.times, w.queries.times)).min()) for w in works]
    slacks = [[w.rounding.slack] for w in works]
    origins = [[w.rounding.origin + start] for w, start in zip(works, starts, strict=True)]
    by_recording = torch.tensor([slacks, origins], dtype=torch.float64, device=device)
    rounding = Rounding(by_recording[0], by_recording[1], min(w.rounding.lead for w in works))

    def together(parts: list[Rows]) -> Tokens:
        if len(parts) == 1:
            return Tokens(parts[0].values[None], (parts[0].times - starts[0])[None].to(device))
        values, times = parts[0].then(*parts[1:])
        sizes = [len(part.times) for part in parts]
        samples = torch.repeat_interleave(torch.tensor(sizes))
        times = times - times.new_tensor(starts)[samples]
        return Tokens(values[None], times[None].to(device), False, samples[None].to(device), sizes)

    timeless, timed, queries = (together(list(parts)) for parts in zip(*(w[:3] for w in works), strict=True))
    old_timeless, old_timed = (together(list(parts)) for parts in zip(*(w.memory for w in works), strict=True))
    sequence = Sequence(
        partial(fusion._plan, rounding, 1, False),
        [timeless] if timeless.length else [],
        [timed],
        queries,
        "joint" if fusion.joint_queries else "readers",
        ([old_timeless] if old_timeless.length else [], [old_timed]),
    )
    shape = (len(fusion.layers), 2, fusion.heads, fusion.dim // fusion.heads)
    found: list[Tensor] = []
    earlier = [part.values.unflatten(2, shape).permute(2, 3, 0, 4, 1, 5) for part in (old_timeless, old_timed)]

    def remember(layer: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        found.extend((k, v))
        k, v = (
            torch.cat((old[0], new[:, :, : timeless.length], old[1], new[:, :, timeless.length :]), dim=2).to(new.dtype)
            for new, *old in zip((k, v), earlier[0][layer], earlier[1][layer], strict=True)
        )
        return k, v

    answers = fusion._run_layers(sequence, remember).split([len(w.queries.times) for w in works], dim=1)

    # The sequence holds all timeless tokens, then all timed ones, then all queries, which have keys only if joint.
    keyed = [[w.timeless, w.timed] + [w.queries] * fusion.joint_queries for w in works]
    rows = torch.stack([x[0].transpose(0, 1) for x in found], dim=1).flatten(1)
    rows_by_kind = rows.split([len(part.times) for parts in zip(*keyed, strict=True) for part in parts])
    results = []
    for index, (work, fused, parts) in enumerate(zip(works, answers, keyed, strict=True)):
        new = [Rows(values, part.times) for values, part in zip(rows_by_kind[index :: len(works)], parts, strict=True)]
        # A copy, as a view would keep the whole step's rows alive.
        fixed = Rows(new[0].values.clone(), new[0].times)
        results.append((fused, Memory(work.memory.timeless.then(fixed), work.memory.timed.then(*new[1:]))))
    return results
