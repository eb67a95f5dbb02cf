"""Hide whole streams, or parts of them, to train and test for missing input."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mmfuse.checks import check_fraction, check_positive
from mmfuse.clock import align
from mmfuse.moving import is_capturing
from mmfuse.stream import Stream, given_streams
from mmfuse.timeline import invert


class ModalityDropout(nn.Module):
    """In training, hide each stream of each sample at random.

    A hidden stream is masked, not removed, so every parameter still gets a gradient. Nothing is rescaled.

    Args:
        p: the chance of hiding a stream: one number for all, or a dict by name. Streams not in the dict are kept.
        keep_one: if a sample would lose every stream that it has, keep one of them, chosen at random.
        generator: the source of randomness; by default torch's own, which ``torch.manual_seed`` seeds.

    Example:
        >>> streams = {"audio": Stream(torch.ones(2, 5, 3), rate=50)}
        >>> ModalityDropout({"audio": 1.0})(streams)["audio"].mask.tolist()
        [[False], [False]]
    """

    def __init__(
        self, p: float | Mapping[str, float], *, keep_one: bool = False, generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        if isinstance(p, Mapping):
            for name, chance in p.items():
                check_fraction(f'modality dropout of stream "{name}"', chance)
        else:
            check_fraction("modality dropout", p)
        self.p = {name: float(chance) for name, chance in p.items()} if isinstance(p, Mapping) else float(p)
        self.keep_one = bool(keep_one)
        self.generator = generator

    def _chance(self, name: str) -> float:
        return self.p.get(name, 0.0) if isinstance(self.p, dict) else self.p

    def forward(self, streams: Mapping[str, Stream | None]) -> dict[str, Stream]:
        """Return the streams, with new masks in training. Those given as None are left out."""
        given = given_streams(streams)
        if not self.training or not given:
            return given
        names = sorted(given)  # so that a seed hides the same streams in whatever order they come
        features = given[names[0]].features
        # Drawn on the host, the hidden tokens are counted without a wait. A graph must draw anew at each replay.
        on_host = not (self.keep_one or torch.compiler.is_compiling() or is_capturing(features))
        on_host = on_host and (self.generator is None or self.generator.device.type == "cpu")
        device = torch.device("cpu") if on_host else features.device
        draws = _uniform((2, len(names), features.shape[0]), device, self.generator)
        keep = torch.stack([draws[0, index] >= self._chance(name) for index, name in enumerate(names)])
        if self.keep_one:
            there = torch.stack([given[name].present.any(1) for name in names])
            spared = draws[1].where(there, -1).argmax(0) == torch.arange(len(names), device=keep.device)[:, None]
            keep = keep | (spared & ~(keep & there).any(0))
        return {name: stream.masked(keep[names.index(name), :, None]) for name, stream in given.items()}

    def extra_repr(self) -> str:
        return f"p={self.p}, keep_one={self.keep_one}"


def mask_spans(
    stream: Stream, fraction: float, *, span: float | None = None, generator: torch.Generator | None = None
) -> Stream:
    """Hide a share of each sample's present tokens, in unbroken runs at random times.

    Args:
        stream: its tokens may be in any order; runs follow time.
        fraction: the share to hide, rounded to whole tokens.
        span: the share in one run; by default there is a single run. Runs do not touch while there is room, and the
            last is cut short to meet ``fraction``.
        generator: the source of randomness.

    Example:
        >>> stream = Stream(torch.ones(1, 100, 3), rate=25)
        >>> int(mask_spans(stream, 0.3, span=0.05).mask.sum())  # six holes of five tokens
        70
    """
    check_fraction("fraction", fraction)
    if span is not None:
        check_positive("span", span)
        check_fraction("span", span)
    span = span or fraction or 1.0
    (times,), _ = align([stream._stamps("the stream")], 0.0)
    device = times.device
    count = stream.present.sum(1, keepdim=True).to(device)
    runs = math.ceil(round(fraction / span, 9))
    steps = torch.arange(runs + 1, device=device)
    hidden = ((steps.double() * span).clamp(max=fraction) * count).round().long()  # [B, runs + 1], running total
    free = count - hidden[:, -1:]
    apart = (free >= runs - 1).long()  # one kept token between runs, if there are enough
    room = free - apart * (runs - 1) + 1
    kept = (_uniform((len(count), runs), device, generator).double() * room).long().sort().values + apart * steps[:-1]
    edges = torch.stack((kept + hidden[:, :-1], kept + hidden[:, 1:]), dim=-1).flatten(1)
    ranks = invert(times.argsort(stable=True)).expand(len(count), -1).contiguous()
    outside = torch.searchsorted(edges, ranks, right=True) % 2 == 0
    return stream.masked(outside.to(stream.features.device))


def mask_scattered(stream: Stream, fraction: float, *, generator: torch.Generator | None = None) -> Stream:
    """Hide a share of each sample's present tokens, rounded to whole tokens and picked one by one at random."""
    check_fraction("fraction", fraction)
    present = stream.present
    ranks = invert(_uniform(present.shape, present.device, generator).where(present, 1).argsort())
    return stream.masked(ranks >= (present.sum(1, keepdim=True) * fraction).round())


def _uniform(shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return torch.rand(shape, device=device, dtype=torch.float32)
    draws = torch.rand(shape, device=generator.device, dtype=torch.float32, generator=generator)
    return draws.to(device, non_blocking=device.type == "cuda")
