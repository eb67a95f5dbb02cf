"""Makes videos with real faces in them: the public-domain portrait that comes with matplotlib, pasted where asked."""

from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np
from matplotlib import cbook

RATE = 16_000
# The portrait's face, from forehead to chin: the centre and the height in its pixels.
FACE_CENTRE, FACE_HEIGHT = (265, 225), 203


@cache
def _portrait(height):
    image = cv2.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)), cv2.IMREAD_COLOR_RGB)
    x, y = FACE_CENTRE
    side = round(400 * height / FACE_HEIGHT)
    return cv2.resize(image[y - 200 : y + 200, x - 200 : x + 200], (side, side), interpolation=cv2.INTER_AREA)


def scene(*faces, size=(320, 240), backdrop=(70, 90, 110)):
    """An RGB picture. Each face is (x, y, height) in pixels."""
    image = np.empty((size[1], size[0], 3), np.uint8)
    image[:] = backdrop
    for x, y, height in faces:
        portrait = _portrait(height)
        shift = np.array([[1, 0, x - len(portrait) / 2], [0, 1, y - len(portrait) / 2]], float)
        cv2.warpAffine(portrait, shift, size, image, borderMode=cv2.BORDER_TRANSPARENT)
    return image


def noise(seconds, rate=RATE, seed=0):
    """Sound below 3 kHz that swells and fades, the same at any rate."""
    random, times = np.random.default_rng(seed), np.arange(round(seconds * rate), dtype=np.float64) / rate
    tones = sum(np.sin(2 * np.pi * pitch * times) for pitch in random.uniform(100, 3000, 6))
    return (0.05 * tones * (1.1 + np.sin(2 * np.pi * 1.7 * times))).astype(np.float32)


def write_video(
    path, images, *, fps=25, times=None, sound=None, rate=RATE, codec="libx264", pixels="yuv420p", options=None,
    audio_codec=None, setup=None,
):  # fmt: skip
    """`sound` is `[S]` or `[channels, S]`, or a list of (start, samples). `setup` may change the video stream."""
    with av.open(f"file:{path}", "w", container_options={"max_interleave_delta": "0"}) as output:
        default = {"preset": "ultrafast", "crf": "16"} if codec == "libx264" else {}
        video = output.add_stream(codec, Fraction(fps).limit_denominator(1001), options or default)
        video.codec_context.pix_fmt = pixels
        if times is not None:
            video.codec_context.time_base = Fraction(1, 1000)
        runs = [] if sound is None else sound if isinstance(sound, list) else [(0, sound)]
        if runs:
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(np.atleast_2d(runs[0][1]))]
            audio = output.add_stream(
                audio_codec or ("pcm_f32le" if path.suffix == ".mkv" else "aac"), rate, layout=layout
            )
        for index, image in enumerate(images):
            if not index:
                video.codec_context.height, video.codec_context.width = image.shape[:2]
                if setup:
                    setup(video)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = index if times is None else round(1000 * times[index])
            frame.time_base = 1 / Fraction(fps).limit_denominator(1001) if times is None else Fraction(1, 1000)
            output.mux(video.encode(frame))
        output.mux(video.encode())
        for start, samples in runs:
            samples = np.atleast_2d(samples)
            for first in range(0, samples.shape[1], 1024):
                frame = av.AudioFrame.from_ndarray(samples[:, first : first + 1024].copy(), "fltp", layout)
                frame.sample_rate, frame.pts, frame.time_base = rate, round(start * rate) + first, Fraction(1, rate)
                output.mux(audio.encode(frame))
        if runs:
            output.mux(audio.encode())
    return path


def drifting(seconds, fps=25):
    """Pictures of one face that moves to the right at 20 px a second."""
    return (scene((120 + 20 * index / fps, 120, 90)) for index in range(round(seconds * fps)))


def repeat_video(source, path, copies):
    """Join copies of a file end to end, without encoding."""
    with av.open(f"file:{path}", "w") as output:
        for copy in range(copies):
            with av.open(f"file:{source}") as original:
                if not copy:
                    streams = [output.add_stream_from_template(stream) for stream in original.streams]
                    last = [-np.inf] * len(streams)
                length = original.streams.video[0].duration * original.streams.video[0].time_base
                for packet in original.demux():
                    if packet.dts is None:
                        continue
                    index, shift = packet.stream.index, round(copy * length / packet.time_base)
                    if packet.dts + shift > last[index]:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, streams[index]
                        last[index] = packet.dts
                        output.mux(packet)
    return path
