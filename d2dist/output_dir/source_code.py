"""Which code trains a run: the git commit, and a digest of each of the user's own files."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from d2dist.errors import first_few
from d2dist.output_dir.record import Record

logger = logging.getLogger(__name__)

_NOT_THE_USERS = sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_GIT_S = 5


def update(record: Record, config_files: Mapping[str, str], step: int) -> None:
    """Put the code that is now running into `record`, and say what has changed before `step`."""
    now = {name: _entry(path, _digest_of(path)) for name, path in _imported().items()}
    for path, text in config_files.items():
        if _is_the_users(path):
            now[os.path.relpath(path)] = _entry(path, _digest(text.encode()))
    for name, old in record.sources.items():  # an evaluation may import it later
        if name not in now and Path(old["path"]).exists():
            now[name] = _entry(old["path"], _digest_of(old["path"]))
    known = sorted(record.sources.keys() & now.keys())
    changed = [name for name in known if record.sources[name]["digest"] != now[name]["digest"]]
    record.sources, former = now, record.commit
    if changed or former is None:  # a later commit of the same files changes nothing
        record.commit = _commit(config_files)
    if changed:
        commits = {"former_commit": former, "commit": record.commit}
        record.code_changes.append({"step": step, "files": changed, **commits})
        logger.warning(f"This run's code has changed since it stopped: {first_few(changed, 20)}.")


def add_late_imports(record: Record) -> None:
    for name, path in _imported().items():
        if name not in record.sources:
            record.sources[name] = _entry(path, _digest_of(path))


def _imported() -> dict[str, str]:
    """The user's files by the names under which they are imported, which a moved checkout keeps."""
    found = {}
    for name, module in sys.modules.copy().items():
        path = inspect.getattr_static(module, "__dict__", None) and vars(module).get("__file__")
        if isinstance(path, str) and path.endswith(".py") and _is_the_users(path):
            depth = name.count(".") + 1 + path.endswith("__init__.py")
            found["/".join(Path(path).parts[-depth:])] = path
    return found


@functools.cache
def _is_the_users(path: str) -> bool:
    is_installed = path.startswith(_NOT_THE_USERS) or _INSTALLED & set(Path(path).parts)
    return not is_installed and Path(path).is_file()


def _entry(path: str, digest: str) -> dict[str, str]:
    return {"path": str(Path(path).absolute()), "digest": digest}


def _digest_of(path: str) -> str:
    with contextlib.suppress(OSError):
        return _digest(Path(path).read_bytes())
    return "unreadable"


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _commit(config_files: Mapping[str, str]) -> str | None:
    """The commit of the repository that holds the config, or else the working directory."""
    for folder in [*(Path(path).parent for path in list(config_files)[:1]), Path()]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            words = ["git", "-C", str(folder), "rev-parse", "HEAD"]
            done = subprocess.run(words, capture_output=True, check=True, timeout=_GIT_S)
            return done.stdout.decode().strip()
    return None
