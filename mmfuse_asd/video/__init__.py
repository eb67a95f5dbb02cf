"""From pictures to shots, face tracks, landmarks and crops. Nothing here imports torch."""

from mmfuse_asd.media.audio import read_audio
from mmfuse_asd.video.networks import find_faces
from mmfuse_asd.video.reader import FaceReader, clip_from_images, read_tracks
from mmfuse_asd.video.tracks import FaceTrack

__all__ = ["FaceReader", "FaceTrack", "clip_from_images", "find_faces", "read_audio", "read_tracks"]
