"""Where `d2dist eval` keeps an evaluator's files, so that no other evaluation overwrites them."""

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

_PROBE_BYTES = 2**18


class Destination(NamedTuple):
    output_dir: Path
    checkpoint: str  # its file's name, without the suffix

    def folder_for(self, test_name: str, evaluation_id: str) -> Path:
        name = re.sub(r"[^\w.+-]+", "_", test_name)[-60:]
        return (
            self.output_dir.absolute()
            / "inference"
            / f"{self.checkpoint}-{name}-{evaluation_id[:8]}"
        )

    def link_to(self, folder: Path, test_set: str) -> None:
        """Have inference/CHECKPOINT, or `test_set` in there, lead to the latest evaluation."""
        link, spare = folder.parent / self.checkpoint / test_set, secrets.token_hex(4)
        with contextlib.suppress(OSError):  # the filesystem may have no links
            if test_set and (top := folder.parent / self.checkpoint).is_symlink():
                top.unlink()
            link.parent.mkdir(parents=True, exist_ok=True)
            if link.is_dir() and not link.is_symlink():  # release 0.3 wrote there
                link.rename(folder.parent / f"{self.checkpoint}-earlier-{spare}")
            (draft := link.with_name(f".{spare}")).symlink_to(os.path.relpath(folder, link.parent))
            draft.replace(link)


def why_unwritable(folder: Path) -> str | None:
    """Why no file can be written in `folder`, which this makes. None if one can."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            for _ in range(2):  # the first may be cut short without an error
                file.write(os.urandom(_PROBE_BYTES))
            os.fsync(file.fileno())
    except OSError as error:
        return error.strerror or str(error)
    return None
