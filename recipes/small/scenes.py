"""Compose conversations from a store of single faces, and fit the rule by which `detect` judges a scene.

    python recipes/small/scenes.py STORE [--model M] [--learn]

It prints the figures of the model alone, of the shipped rule and of the best rule for this model, whose constants
belong in `mmfuse_asd.scoring.judging.Rule`. Half of the speakers fit, and the others measure. `--learn` also trains a
`JointFusion` to do the rule's job.
"""

import argparse
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from mmfuse import JointFusion, Stream
from mmfuse_asd.clips import Clip
from mmfuse_asd.data.store import Store
from mmfuse_asd.evaluation.metrics import average_precision
from mmfuse_asd.model import ROAMASD
from mmfuse_asd.preprocessing import SAMPLE_RATE
from mmfuse_asd.results import Track
from mmfuse_asd.scoring.agreement import LAGS, agreement
from mmfuse_asd.scoring.batches import predict_windows
from mmfuse_asd.scoring.judging import Rule, judge, without_flicker
from mmfuse_asd.scoring.odds import log_odds, sigmoid
from mmfuse_asd.scoring.scene import Scores

RATE, SECONDS = 25, 10
TIMES = np.arange(SECONDS * RATE) / RATE
HOP = SAMPLE_RATE // RATE


class Manners(NamedTuple):
    """How often things happen in a turn."""

    #: That none, one or two of the faces talk.
    talkers: tuple[float, float, float]
    #: That a turn of none has a voice from outside the picture.
    off_screen: float
    #: That a listener's lips move as if it talked. It stands for laughing, chewing and whispering.
    unheard: float


# These are guesses, so a judge that is fitted to the first must also hold up under the second.
ORDERLY, UNRULY = Manners((0.2, 0.68, 0.12), 0.5, 0.15), Manners((0.35, 0.35, 0.3), 0.8, 0.35)


class Take(NamedTuple):
    """One face that both talks and listens: the runs of frames in which it does each."""

    speaker: str
    clip: Clip
    talks: list[np.ndarray]
    listens: list[np.ndarray]


class Conversation(NamedTuple):
    """``[faces, frames]``: the truth, the model's probabilities, and the agreement of lips and voice."""

    labels: np.ndarray
    raw: np.ndarray
    fits: np.ndarray


Judge = Callable[[Conversation], np.ndarray]


def read_takes(store: Store) -> list[Take]:
    takes = []
    for track in store:
        clip, labels = track.clip()
        runs = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1)
        talks = [run for run in runs if labels[run[0]] == 1 and len(run) >= RATE]
        listens = [run for run in runs if labels[run[0]] == 0 and len(run) >= RATE / 2]
        if talks and listens and clip.audio is not None:
            takes.append(Take(track.video_id.split("/")[1], clip, talks, listens))
    return takes


def compose(takes: Sequence[Take], manners: Manners, rng: np.random.Generator) -> tuple[list[Clip], np.ndarray]:
    """Return the faces of one conversation, with the sound that they share, and their labels."""
    by_speaker = {takes[index].speaker: takes[index] for index in rng.permutation(len(takes))}
    cast = [list(by_speaker.values())[index] for index in rng.permutation(len(by_speaker))]
    outsider, *faces = cast[: 1 + rng.choice([1, 2, 2, 2, 3, 3, 4])]
    frames, labels = np.zeros((2, len(faces), len(TIMES)), int)
    sound, start = np.zeros((len(TIMES), HOP), np.float32), 0
    while start < len(TIMES):
        talkers = rng.permutation(len(faces))[: rng.choice(3, p=manners.talkers)]
        voices = {index: faces[index] for index in talkers}
        if not voices and rng.random() < manners.off_screen:
            voices[-1] = outsider
        runs = {index: take.talks[rng.integers(len(take.talks))] for index, take in voices.items()}
        wanted = round(RATE * np.exp(rng.uniform(np.log(0.8), np.log(8 if voices else 1.5))))
        count = min(wanted, len(TIMES) - start, *map(len, runs.values()))
        turn = slice(start, start + count)
        for index, take in enumerate(faces):
            choices = take.talks if rng.random() < manners.unheard else take.listens
            frames[index, turn] = _to_and_fro(choices[rng.integers(len(choices))], count, rng)
        for index, run in runs.items():
            spoken = run[rng.integers(len(run) - count + 1) :][:count]
            sound[turn] += _voice(voices[index].clip, spoken) * rng.uniform(0.6, 1)
            if index >= 0:
                frames[index, turn], labels[index, turn] = spoken, 1
        start += count
    audio = sound.ravel() + rng.normal(0, 10 ** rng.uniform(-3.5, -2), sound.size).astype(np.float32)
    heard = {"times": TIMES, "audio": audio, "audio_seen": None, "audio_start": 0.0}
    return [replace(take.clip.frames(rows), **heard) for take, rows in zip(faces, frames, strict=True)], labels


def _to_and_fro(run: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    there_and_back = np.r_[run, run[::-1]]
    return there_and_back.take(rng.integers(len(there_and_back)) + np.arange(count), mode="wrap")


def _voice(clip: Clip, frames: np.ndarray) -> np.ndarray:
    first = round((clip.times[frames[0]] - clip.audio_start) * SAMPLE_RATE)
    samples = clip.audio.take(first + np.arange(len(frames) * HOP), mode="clip")
    return 0.05 * samples.reshape(-1, HOP) / (samples.std() + 1e-6)


def in_step(model: ROAMASD, take: Take) -> Take:
    """Undo the small lag of a take. In a real scene all faces share one, which `detect` corrects."""
    ratios = agreement(model, [take.clip], take.clip.times[0], len(take.clip) // RATE)[0].sum(0)
    lag = LAGS[np.where(abs(LAGS) < 0.1, ratios, -np.inf).argmax()]
    return take._replace(clip=replace(take.clip, audio_start=take.clip.audio_start - lag))


def conversations(model: ROAMASD, takes: Sequence[Take], manners: Manners, seed: int) -> list[Conversation]:
    rng, scored = np.random.default_rng(seed), []
    for _ in range(150):
        clips, labels = compose(takes, manners, rng)
        raw, with_fits = (np.array(predict_windows(model, clips, share)) for share in (0, 1))
        scored.append(Conversation(labels, raw, log_odds(with_fits) - log_odds(raw)))
    return scored


def by_rule(rule: Rule) -> Judge:
    def judged(scene: Conversation) -> np.ndarray:
        scored = sigmoid(log_odds(scene.raw) + rule.agreement * scene.fits)
        return np.array(judge([Scores(TIMES, face) for face in scored], rule))

    return judged


def precision(judged: Judge, scenes: Sequence[Conversation]) -> float:
    labels = np.concatenate([scene.labels for scene in scenes])
    return average_precision(labels.ravel(), np.concatenate([judged(scene) for scene in scenes]).ravel())


def fit_rule(scenes: Sequence[Conversation]) -> Rule:
    """Change one constant at a time, where that gains a tenth of a point of mAP."""
    rule = Rule()
    best = precision(by_rule(rule), scenes)
    for factor in (2, 1.5, 1.25):
        for name in asdict(rule):
            for step in (factor, 1 / factor):
                trial = replace(rule, **{name: round(getattr(rule, name) * step, 2)})
                if (value := precision(by_rule(trial), scenes)) > best + 0.001:
                    rule, best = trial, value
                    break
    return rule


class Learned(torch.nn.Module):
    """A face's query carries its own log-odds, and attends to that face's stream and to its rivals'."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"dim": 16, "depth": 2, "heads": 2, "query_dim": 2}
        self.fusion = JointFusion({"own": 2, "rivals": 4}, time_unit=1 / RATE, window=(0.5, 0.5), **sizes)
        self.head = torch.nn.Linear(16, 1)

    @staticmethod
    def inputs(scene: Conversation) -> torch.Tensor:
        """Return ``[faces, frames, 6]``: a face's log-odds and agreement, those of its best rival, and the rest's."""
        own = np.stack([np.tanh(log_odds(scene.raw) / 6), np.tanh(scene.fits / 6)], -1)
        rows = []
        for index, face in enumerate(own):
            others = np.concatenate([np.delete(own, index, 0), np.full((2, *face.shape), -1.5)])
            best, second = np.take_along_axis(others, (-others[..., :1]).argsort(0), 0)[:2]
            rows.append(np.concatenate([face, best, second], -1))
        return torch.tensor(np.array(rows), dtype=torch.float32)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        own, rivals = inputs.split([2, 4], -1)
        # Every third frame is token enough, since the model's log-odds are smooth.
        streams = {"own": Stream(own[:, ::3], rate=RATE / 3), "rivals": Stream(rivals[:, ::3], rate=RATE / 3)}
        fused = self.fusion(streams, torch.from_numpy(TIMES[: inputs.shape[1]]), query_features=own)
        return self.head(fused)[..., 0]


def learn(scenes: Sequence[Conversation], steps: int = 600) -> Judge:
    torch.manual_seed(0)
    model, span = Learned(), 3 * RATE
    inputs = torch.cat([model.inputs(scene) for scene in scenes])
    labels = torch.tensor(np.concatenate([scene.labels for scene in scenes]), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (24, 1))
        frames = torch.randint(len(TIMES) - span, (24, 1)) + torch.arange(span)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(inputs[rows, frames]), labels[rows, frames]).backward()
        optimizer.step()
        schedule.step()
    model.eval().requires_grad_(False)

    def judged(scene: Conversation) -> np.ndarray:
        return np.array([without_flicker(TIMES, face) for face in model(model.inputs(scene)).sigmoid().numpy()])

    return judged


def report(name: str, judged: Judge, scenes: Sequence[Conversation]) -> None:
    scores, labels = np.concatenate([judged(s) for s in scenes]), np.concatenate([s.labels for s in scenes]) == 1
    at_once = labels & np.concatenate([np.broadcast_to(s.labels.sum(0) > 1, s.labels.shape) for s in scenes])
    turns = np.array([end - start for face in scores for start, end in Track("", TIMES, TIMES, face).turns])
    called = [(scores[rows] >= 0.5).mean() for rows in (labels, at_once, ~labels)]
    figures = average_precision(labels.ravel(), scores.ravel()), *called, (turns < 0.15).mean()
    print(f"| {name} |", " | ".join(f"{100 * figure:.1f}" for figure in figures), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="prepared faces that the model was not trained on")
    parser.add_argument("--model", default="small")
    parser.add_argument("--learn", action="store_true")
    arguments = parser.parse_args()
    model = ROAMASD.from_pretrained(arguments.model)
    takes = [in_step(model, take) for take in read_takes(Store(arguments.store))]
    first, second = ([take for take in takes if zlib.crc32(take.speaker.encode()) % 2 == half] for half in (0, 1))
    fitting = conversations(model, first, ORDERLY, 0)
    rule = fit_rule(fitting)
    judges = {"The model alone": lambda scene: scene.raw, "The shipped rule": by_rule(Rule()), rule: by_rule(rule)}
    if arguments.learn:
        judges["JointFusion"] = learn(fitting)
    print(
        "| Scenes | Judge | mAP | Found | Found in overlap | False alarms | Turns under 0.15 s |\n" + "|---" * 7 + "|"
    )
    for seed, (title, manners) in enumerate({"Orderly": ORDERLY, "Unruly": UNRULY}.items(), 1):
        scenes = conversations(model, second, manners, seed)
        for name, judged in judges.items():
            report(f"{title} | {name}", judged, scenes)


if __name__ == "__main__":
    main()
