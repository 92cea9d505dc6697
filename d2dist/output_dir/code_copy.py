"""d2dist_code/N/: the user's code as a command ran it, in plain files."""

import contextlib
import functools
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from d2dist.output_dir.filesystem import retrying, writing
from d2dist.output_dir.record import Command
from d2dist.user_code import Code, Source, digest

NAME = "d2dist_code"
_GIT_S = 5


def entries_of(sources: Mapping[str, Source]) -> dict[str, dict[str, Any]]:
    """What the record holds of each file."""
    return {
        name: {"path": source.path, "digest": digest(source.text), "module": source.module}
        for name, source in sources.items()
    }


def write(place: Path, sources: Mapping[str, Source]) -> None:
    for name, source in sources.items():
        writing(place / name, functools.partial(_write_file, place / name, source.text))


def _write_file(path: Path, text: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)


def read(folder: Path, command: Command) -> Code:
    """The code that `command` ran. A file of which there is no copy is left to the user's own."""
    code = Code()
    for name, entry in command.sources.items():
        if "text" in entry:  # release 0.3 had it in the record
            code.config_texts[entry["path"]] = entry["text"]
        elif command.code and (copy := folder / command.code / name).exists():
            text = retrying(copy, copy.read_bytes)
            if entry["module"]:
                code.modules[name] = Source(entry["path"], text, entry["module"])
            else:
                code.config_texts[entry["path"]] = text.decode()
    return code


def commit_around(config_file: str | None) -> str | None:
    """The commit of the repository that holds the config, or else the working directory."""
    for folder in (Path(config_file or "").parent, Path()):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            words = ["git", "-C", str(folder), "rev-parse", "HEAD"]
            done = subprocess.run(words, capture_output=True, check=True, timeout=_GIT_S)
            return done.stdout.decode().strip()
    return None
