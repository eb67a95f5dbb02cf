"""Time the paper preset against the same architecture as plain PyTorch, both under bfloat16 autocast.

    python benchmarks/model.py [stages track scene train] [--cpu-time]

It runs on a GPU when there is one. Weights are random, so nothing is downloaded.
"""

import argparse
import itertools
import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from model_plain import PlainModel

from mmfuse import Stream
from mmfuse_asd.clips import Clip
from mmfuse_asd.model import ROAMASD, collate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VARIANTS = ("plain", "padded", "unpadded")


def noise_clip(seconds):
    random, frames = np.random.default_rng(), round(25 * seconds)
    return Clip(
        times=np.arange(frames) / 25,
        face=random.integers(0, 256, (frames, 122, 122), np.uint8),
        mouth=random.integers(0, 256, (frames, 88, 88), np.uint8),
        audio=random.normal(0, 0.1, 640 * frames).astype(np.float32),
    )


def autocast():
    return torch.autocast(DEVICE.type, torch.bfloat16)


class Bench:
    """Each case returns, for each row of the table, what to time for the plain model and for ours."""

    def __init__(self, options):
        self.options = options
        # The training case drops streams itself, so that every variant and every repeat has the same work.
        model = ROAMASD.from_preset("paper", pretrained=False, modality_dropout=None, audio_model=options.whisper)
        self.plain = PlainModel(model).to(DEVICE)
        self.ours = model.use_bfloat16().to(DEVICE)

    def batch(self, clips, **options):
        return {name: value.to(DEVICE) for name, value in collate(clips, self.ours.config, **options).items()}

    def stages(self):
        plain, ours = self.plain, self.ours
        batch = self.batch([noise_clip(self.options.seconds)])
        waveform, times, mask, face, mouth = (batch[k] for k in ("waveform", "times", "frame_mask", "face", "mouth"))
        shapes = {"audio": (2 * times.shape[1], 50), "face": (times.shape[1], 25), "mouth": (times.shape[1], 25)}
        streams = {
            name: Stream(torch.randn(1, length, ours.encoders[name].width, device=DEVICE), rate=rate)
            for name, (length, rate) in shapes.items()
        }
        return {
            "audio encoder": (lambda: plain.audio(waveform), lambda: ours.encode_audio(waveform)),
            "face encoder": (lambda: plain.face(face, mask), lambda: ours.encode_video(times, face=face)),
            "mouth encoder": (lambda: plain.mouth(mouth, mask), lambda: ours.encode_video(times, mouth=mouth)),
            "fusion and head": (lambda: plain.model.classify(streams, times), lambda: ours.classify(streams, times)),
        }

    def track(self):
        batch = self.batch([noise_clip(self.options.seconds)])
        return {"one track": (lambda: self.plain(**batch), lambda: self.ours(**batch))}

    def scene(self):
        audio = noise_clip(self.options.seconds).audio
        clips = [replace(noise_clip(self.options.seconds), audio=audio) for _ in range(3)]
        separate, shared = self.batch(clips), self.batch(clips, share_audio=True)
        return {"three faces": (lambda: self.plain(**separate), lambda: self.ours(**shared))}

    def train(self):
        batch = self.batch([noise_clip(self.options.train_seconds) for _ in range(self.options.batch)])
        for first, name in enumerate(("audio_mask", "face_mask", "mouth_mask")):
            batch[name][first::7] = False  # One clip in seven: just under the paper's 15%.
        labels = torch.randint(2, batch["times"].shape, device=DEVICE)

        def stepper(model):
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=1e-4)

            def step():
                with torch.enable_grad():
                    loss = F.cross_entropy(model.train()(**batch).mT, labels)
                with torch.autocast(DEVICE.type, enabled=False):
                    loss.backward()
                torch.nn.utils.clip_grad_norm_(trained, 5.0)
                optimizer.step()
                optimizer.zero_grad()

            return step

        return {"training step": (stepper(self.plain), stepper(self.ours))}

    def measure(self, plain, ours):
        """Return each variant's shortest time and its peak memory, weights included. The variants take turns."""
        clock = time.process_time if self.options.cpu_time else time.perf_counter
        seconds, memory = dict.fromkeys(VARIANTS, np.inf), {}
        for repeat, variant in itertools.product(range(self.options.repeats), VARIANTS):
            model, work = (self.plain, plain) if variant == "plain" else (self.ours, ours)
            model.eval()
            self.ours.encoders["audio"].pad = variant == "padded"
            with torch.no_grad(), autocast(), PeakMemory() if repeat == 0 else nullcontext() as peak:
                torch.get_device_module(DEVICE).synchronize()
                start = clock()
                work()
                torch.get_device_module(DEVICE).synchronize()
                seconds[variant] = min(seconds[variant], clock() - start)
            if peak:
                memory[variant] = peak.bytes + sum(value.nbytes for value in model.state_dict().values())
        return seconds, memory


class PeakMemory:
    """The most tensor memory that a block holds at once, beyond what was held before it."""

    def __enter__(self):
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()
        else:
            self.profile = torch.autograd.profiler.profile(profile_memory=True).__enter__()
        return self

    def __exit__(self, *error):
        if DEVICE.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated() - self.before
        else:
            self.profile.__exit__(*error)
            events = sorted(self.profile.kineto_results.events(), key=lambda event: event.start_ns())
            self.bytes = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def main():
    gpu, cases = DEVICE.type == "cuda", ["stages", "track", "scene", "train"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=cases, metavar="CASE", help=", ".join(cases))
    parser.add_argument("--seconds", type=float, default=10, help="the length of a track in inference")
    parser.add_argument("--train-seconds", type=float, default=4, help="the length of a training clip")
    parser.add_argument("--batch", type=int, default=28 if gpu else 7, help="training clips; a multiple of 7")
    parser.add_argument("--repeats", type=int, default=10 if gpu else 2)
    parser.add_argument("--whisper", default="openai/whisper-large-v3", help="the model whose sizes to use")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread and its CPU time, on a busy machine")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(cases)}")
    if options.batch % 7:
        parser.error("--batch must be a multiple of 7, so that one clip in seven loses each stream")
    if options.cpu_time:
        if gpu:
            parser.error("--cpu-time cannot time a GPU")
        torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True

    bench = Bench(options)
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} thread(s)"
    print(f"{hardware}, torch {torch.__version__}, sizes of {options.whisper}, best of {options.repeats}\n")
    print("| Case | Plain | Whisper padded | Whisper unpadded | Peak GB, in the same order |\n|---|---|---|---|---|")
    for case in sorted(set(options.cases), key=cases.index):
        for row, works in getattr(bench, case)().items():
            seconds, memory = bench.measure(*works)
            ours = [f"{seconds[v]:.3g} s, {seconds['plain'] / seconds[v]:.1f}x" for v in VARIANTS[1:]]
            peaks = ", ".join(f"{memory[variant] / 1e9:.1f}" for variant in VARIANTS)
            print(f"| {row} | {seconds['plain']:.3g} s | {' | '.join(ours)} | {peaks} |", flush=True)
    if "train" in options.cases:
        frames = options.batch * round(25 * options.train_seconds)
        rates = ", ".join(f"{frames / seconds[variant]:.0f} ({variant})" for variant in VARIANTS)
        print(f"\nFrames per second consumed in training: {rates}")


if __name__ == "__main__":
    main()
