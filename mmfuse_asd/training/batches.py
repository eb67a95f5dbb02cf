"""Training batches as a pure function of the seed and the batch's number, which is what makes resuming exact."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmfuse_asd.clips import Clip
from mmfuse_asd.data.store import Store, StoredTrack
from mmfuse_asd.errors import InputError
from mmfuse_asd.model import ModelConfig, collate
from mmfuse_asd.scoring import cut_to_cell
from mmfuse_asd.training.augment import draw_foreground, draw_noise, find_noise, mix, vary_picture
from mmfuse_asd.training.config import TrainConfig
from mmfuse_asd.training.splice import Splicer

# Clips of one bucket differ in length by at most this factor, which bounds the padding.
_BUCKET_RATIO = 1.15


class _Window(NamedTuple):
    track: StoredTrack
    cell: int


class _Bucket(NamedTuple):
    batch_size: int
    #: For each store, its windows and how many of them an epoch takes.
    shares: list[tuple[list[_Window], int]]


class Batches:
    """An endless sequence of augmented batches: the model's inputs, ``labels`` ``[B, T]`` and ``lags`` ``[B]``.

    Attributes:
        per_epoch: The number of batches in an epoch, all ranks together.
        sizes: For each store, its labelled frames and how many of those are speaking.
    """

    def __init__(self, config: TrainConfig, model: ModelConfig) -> None:
        self.config, self.model = config, model
        self.noise = find_noise([config.locate(folder) for folder in config.augment.noise])
        self.stores = [Store(config.locate(path)) for path in config.train]
        repeats = config.repeats or [1.0] * len(self.stores)
        tracks = [self._labelled_tracks(store) for store in self.stores]
        self.sizes = [[sum(int((t.labels >= low).sum()) for t in group) for low in (0, 1)] for group in tracks]
        if not any(speaking for _, speaking in self.sizes):
            raise InputError("no frame of the training stores is labelled as speaking")
        if all(labelled == speaking for labelled, speaking in self.sizes) and not config.augment.splice:
            raise InputError("every labelled frame of the training stores is speaking; label some as not speaking too")
        self.splicers: list[Splicer] = []
        if (splice := config.augment.splice) is None:
            self.buckets = self._bucket(tracks, repeats)
            self.per_epoch = sum(math.ceil(sum(n for _, n in b.shares) / b.batch_size) for b in self.buckets)
            self.windows = [window for bucket in self.buckets for windows, _ in bucket.shares for window in windows]
            self._plan: tuple[int, list[list[_Window]]] = (-1, [])
        elif (rate := model.preprocessing.frame_rate) is None:
            raise InputError("augment.splice needs a model with a fixed frame_rate")
        else:
            self.splicers = [Splicer(group, splice, config.augment.swap, rate) for group in tracks]
            frames = np.array([labelled for labelled, _ in self.sizes]) * repeats
            self.shares = frames / frames.sum()
            self.per_epoch = math.ceil(frames.sum() / config.batch_frames)

    def _labelled_tracks(self, store: Store) -> list[StoredTrack]:
        store.require(self.model.preprocessing)
        if not (tracks := [track for track in store if len(track) > 1 and (track.labels >= 0).any()]):
            raise InputError(f"{store.folder} has no labelled track")
        return tracks

    def _batch_size(self, frames: float) -> int:
        return max(1, min(self.config.batch_clips, int(self.config.batch_frames / frames)))

    def _bucket(self, stores: Sequence[Sequence[StoredTrack]], repeats: Sequence[float]) -> list[_Bucket]:
        found: dict[int, list[list[_Window]]] = defaultdict(lambda: [[] for _ in stores])
        longest: dict[int, int] = defaultdict(int)
        for index, tracks in enumerate(stores):
            for track in tracks:
                labels = track.labels
                for cell, frames, weights in self.model.preprocessing.windows(track.times):
                    if (labels[frames] >= 0).any():
                        key = int(math.log(len(weights), _BUCKET_RATIO))
                        found[key][index].append(_Window(track, cell))
                        longest[key] = max(longest[key], len(weights))
        return [
            _Bucket(
                self._batch_size(longest[key]),
                [(windows, math.ceil(len(windows) * n)) for windows, n in zip(found[key], repeats, strict=True)],
            )
            for key in sorted(found)
        ]

    def _epoch(self, epoch: int) -> list[list[_Window]]:
        if self._plan[0] != epoch:
            rng = np.random.default_rng([self.config.seed, 0, epoch])
            batches = []
            for size, shares in self.buckets:
                chosen = [windows[i] for windows, n in shares for i in np.resize(rng.permutation(len(windows)), n)]
                parts = np.array_split(rng.permutation(len(chosen)), math.ceil(len(chosen) / size))
                batches += [[chosen[i] for i in part] for part in parts]
            self._plan = epoch, [batches[i] for i in rng.permutation(len(batches))]
        return self._plan[1]

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.config.seed, 1, number])
        if splice := self.config.augment.splice:
            frames = max(2, round(rng.uniform(*splice.seconds) * self.splicers[0].rate))
            stores = rng.choice(len(self.splicers), self._batch_size(frames), p=self.shares)
            samples = [self._sample((self.splicers[store], frames), rng) for store in stores]
        else:
            epoch, index = divmod(number, self.per_epoch)
            samples = [self._sample(window, rng) for window in self._epoch(epoch)[index]]
        clips, labels, lags = zip(*samples, strict=True)
        return collate(clips, self.model) | {
            "labels": pad_sequence([torch.from_numpy(row).long() for row in labels], True, -1),
            "lags": torch.tensor(lags, dtype=torch.float32),
        }

    def _sample(
        self, source: _Window | tuple[Splicer, int], rng: np.random.Generator
    ) -> tuple[Clip, np.ndarray, float]:
        augment = self.config.augment
        # The audio draw comes first, because a voice is swapped only where it will be heard.
        draw, removal = rng.random(), self.model.dropout_rate("audio")
        removed, kept = draw < removal, draw >= removal + self.model.dropout_rate("zeroed_audio")
        if isinstance(source, _Window):
            clip, labels = self._read(source)
            lag = 0.0
            if kept and clip.audio is not None and rng.random() < augment.swap:
                clip, labels = self._swap_voice(source, clip, labels, rng)
        else:
            splicer, frames = source
            clip, labels, lag = splicer(frames, not removed, rng)
        if removed or (audio := clip.audio) is None:
            clip = replace(clip, audio=None)
        elif not kept:
            # The label means audibly speaking.
            clip, labels = replace(clip, audio=np.zeros_like(audio)), labels.clip(max=0)
        elif augment.noise_only and rng.random() < augment.noise_only:
            clip, labels = replace(clip, audio=draw_foreground(self.noise, len(audio), rng)), labels.clip(max=0)
        elif self.noise and (rng.random() < augment.noise_chance or not audio.any()):
            noise = draw_noise(self.noise, len(audio), rng)
            clip = replace(clip, audio=mix(audio, noise, rng.uniform(*augment.noise_snr)))
        return vary_picture(clip, rng) if augment.visual else clip, labels, lag

    def _read(self, window: _Window) -> tuple[Clip, np.ndarray]:
        rule = self.model.preprocessing
        clip, labels = window.track.clip(*rule.cell_span(window.cell))
        return cut_to_cell(clip, window.cell, rule), labels

    def _swap_voice(
        self, window: _Window, clip: Clip, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[Clip, np.ndarray]:
        assert clip.audio is not None
        for index in rng.integers(len(self.windows), size=8):
            other = self.windows[index]
            # Faces of one scene share its sound.
            elsewhere = other.track.video_id != window.track.video_id or abs(other.cell - window.cell) > 1
            if elsewhere and (voice := self._read(other)[0].audio) is not None:
                return replace(clip, audio=np.resize(voice, len(clip.audio))), labels.clip(max=0)
        return clip, labels
