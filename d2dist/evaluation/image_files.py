"""The image files that `d2dist predict` reads. They are found anew each time, and never listed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from d2dist.errors import ConfigError

_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .jp2 .avif .heic"


class Picture(NamedTuple):
    image_id: int
    name: str  # the path as the user gave it, or as it is found below their folder
    path: Path
    relative: Path  # to the folder that holds all the images


@dataclass(frozen=True)
class Pictures:
    given: Sequence[str]
    directory: Path  # from which `given` counts
    left_out: Sequence[Path]  # folders
    count: int = 0
    root: str = "/"

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Picture]:
        """Each image once. A link to a folder is followed, unless that has another name here."""
        roots = {self._absolute(name).resolve() for name in self.given}
        named = set(map(self._absolute, self.given))
        seen = {folder.resolve() for folder in self.left_out}

        def below(name: Path, is_folder: bool) -> Iterator[Path]:
            path = self._absolute(name)
            if not is_folder:
                if _is_an_image(name) and path not in seen:
                    seen.update(named & {path})
                    yield name
                return
            real = path.resolve()
            is_an_alias = path not in named and path.is_symlink() and roots & {real, *real.parents}
            if is_an_alias or real in seen:
                return
            seen.add(real)
            try:
                children = sorted(os.listdir(path))
            except OSError:
                yield name  # to be listed among what cannot be read
                return
            for child in children:
                yield from below(name / child, os.path.isdir(path / child))

        found = (f for name in self.given for f in below(Path(name), self._absolute(name).is_dir()))
        for image_id, name in enumerate(found, 1):
            path = self._absolute(name)
            yield Picture(image_id, str(name), path, path.relative_to(self.root))

    def _absolute(self, name: str | Path) -> Path:
        return Path(os.path.normpath(self.directory / name))


def find_images(given: Sequence[str], left_out: Sequence[Path]) -> Pictures:
    """The images in these files and folders, apart from the folders in `left_out`."""
    for name in given:
        if not Path(name).exists():
            raise ConfigError(f"{name} does not exist. Give image files, or folders of them.")
    pictures, count, root = Pictures(given, Path.cwd(), left_out), 0, ""
    for picture in pictures:
        count, root = count + 1, os.path.commonpath([root or picture.path, picture.path.parent])
    if not count:
        raise ConfigError(f"There is no image in {', '.join(given)}. d2dist looks for {_SUFFIXES}.")
    return replace(pictures, count=count, root=root)


def _is_an_image(name: Path) -> bool:
    return name.suffix.lower() in _SUFFIXES.split() and not name.name.startswith("._")
