"""The source clips, and the FaceMesh points of the one who talks in each."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from footage import read_frames

from mmfuse_asd.files import atomic
from mmfuse_asd.media.picture import Picture
from mmfuse_asd.video.networks import fit_mesh, scan

_TRAINED_VOXCELEB = {"id00019", "id00026", "id00067", "id00528"}
_HELD_OUT = {"h02", "h06", "h10", "h14", "h18", "h24", "h29", "h30", "h35", "s23", "s24", "s25", "s27", "s30", "s33"}


@dataclass(frozen=True)
class Recording:
    """One clip, whose name is ``corpus/speaker/clip``."""

    name: str
    path: Path

    @property
    def corpus(self) -> str:
        return self.name.split("/")[0]

    @property
    def speaker(self) -> str:
        return self.name.split("/")[1]

    @property
    def source(self) -> str:
        """What clips with one lag share. VoxCeleb's are named after the video that they were cut from."""
        return self.name.rsplit("_", 1)[0] if self.speaker in _TRAINED_VOXCELEB else self.name

    @property
    def held_out(self) -> bool:
        return self.speaker not in _TRAINED_VOXCELEB if self.corpus == "voxceleb" else self.speaker in _HELD_OUT

    def meshes(self, out: Path) -> np.ndarray:
        """Return ``[T, 468, 3]``, with NaN where FaceMesh sees no face. The result is kept in ``out``."""
        path = out / "meshes" / f"{self.name}.npy"
        if not path.exists():
            with atomic(path) as partial:
                np.save(partial, _follow(read_frames(self.path)))
        return np.load(path)


def recordings(data: Path) -> list[Recording]:
    paths = [path for corpus in ("hdtf", "voxceleb", "grid") for path in sorted(data.glob(f"{corpus}/*/*.mp4"))]
    # More of this one speaker adds time and nothing else.
    spare = {path for index, path in enumerate(paths) if path.parent.name == "s1" and index % 7}
    return [Recording(path.relative_to(data).with_suffix("").as_posix(), path) for path in paths if path not in spare]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, rows: list[tuple]) -> None:
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def _follow(frames: list[np.ndarray]) -> np.ndarray:
    """Follow the largest face."""
    meshes, face = np.full((len(frames), 468, 3), np.nan, np.float32), None
    for mesh, frame in zip(meshes, frames, strict=True):
        picture = Picture.from_rgb(frame)
        face = face and fit_mesh(picture, face)
        if face is None and (found := scan(picture, tiled=False)):
            face = fit_mesh(picture, max(found, key=lambda hit: hit.score * (hit.box[3] - hit.box[1])))
        if face is not None:
            mesh[:] = face.points
    return meshes
