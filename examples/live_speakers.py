"""Draw who is speaking as video comes in: green for a face that speaks, red for the others.

python examples/live_speakers.py talk.mp4
ffmpeg -f v4l2 -i /dev/video0 -f pulse -i default -c:v rawvideo -f nut - | python examples/live_speakers.py -
"""

import sys
from collections import deque

import av
import cv2
import matplotlib.pyplot as plt

from mmfuse_asd import SpeakerDetector


def answered_pictures(source, delay=0.4):
    """Yield each picture with its faces, about `delay` seconds after it came."""
    waiting = deque()
    to_mono = av.AudioResampler("flt", "mono")
    with av.open(source) as container, SpeakerDetector.from_pretrained("small").live(delay) as session:
        for frame in container.decode(*container.streams.video[:1], *container.streams.audio[:1]):
            if isinstance(frame, av.AudioFrame):
                for mono in to_mono.resample(frame):
                    session.push_audio(mono.to_ndarray()[0], frame.time, rate=mono.sample_rate)
            else:
                waiting.append(frame.to_ndarray(format="rgb24"))
                # Frames are answered once each and in order.
                for answer in session.push_frame(waiting[-1], frame.time):
                    yield waiting.popleft(), answer.faces
        for answer in session.flush():
            yield waiting.popleft(), answer.faces


def draw(rgb, faces):
    height, width = rgb.shape[:2]
    for face in faces:
        x1, y1, x2, y2 = (round(edge * side) for edge, side in zip(face.box, (width, height) * 2, strict=True))
        colour = (0, 200, 0) if face.speaking >= 0.5 else (220, 0, 0)
        cv2.rectangle(rgb, (x1, y1), (x2, y2), colour, 3)
        cv2.putText(rgb, face.id, (x1, y1 - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.8, colour, 2)
    return rgb


def show(source):
    figure, image = plt.figure(), None
    figure.show()
    for count, (rgb, faces) in enumerate(answered_pictures(source)):
        if not plt.fignum_exists(figure.number):
            break
        if count % 3 == 0:  # Matplotlib cannot keep up with every frame of a camera.
            image = image or figure.add_axes((0, 0, 1, 1)).imshow(rgb, interpolation="nearest")
            image.set_data(draw(rgb.copy(), faces))
            figure.canvas.draw_idle()
            figure.canvas.flush_events()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    show("pipe:0" if sys.argv[1] == "-" else sys.argv[1])
