"""What detectron2's own conventions say of a folder: `last_checkpoint`, and the files' names."""

import contextlib
import logging
import re
from pathlib import Path

from d2dist.output_dir import previous, record
from d2dist.output_dir.filesystem import retrying

logger = logging.getLogger(__name__)

NAME = "last_checkpoint"
_NUMBERED_OR_FINAL = re.compile(r"(.*)_(\d{7,}|final)\.pth")


def is_numbered_or_final(name: str) -> bool:
    """Whether stock's periodic checkpointer would give a file this name."""
    return bool(_NUMBERED_OR_FINAL.fullmatch(name))


def read(folder: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        text = retrying(folder / NAME, lambda: (folder / NAME).read_text("utf-8-sig"))
        return text.strip("\0 \r\n")
    return ""


def by_age(folder: Path) -> list[str]:
    """The numbered and final checkpoints, whoever wrote them, oldest first."""
    files = [
        f for f in previous.matching(folder, ["*.pth"]) if _NUMBERED_OR_FINAL.fullmatch(f.name)
    ]
    ages = retrying(folder, lambda: {each.name: each.lstat().st_mtime_ns for each in files})
    return sorted(ages, key=ages.__getitem__)


def stocks_checkpoints(folder: Path) -> list[str]:
    """Those with the usual prefix, or with that of the last one. Stock keeps no record."""
    prefixes = {"model", *(m[1] for m in [_NUMBERED_OR_FINAL.fullmatch(read(folder))] if m)}
    return [name for name in by_age(folder) if name.rpartition("_")[0] in prefixes]


def back_from_it(folder: Path, own: list[str]) -> list[str]:
    """The checkpoints to try: the one in `last_checkpoint`, and then older ones among `own`."""
    pointed = read(folder)
    if pointed and pointed not in own and (folder / record.NAME).exists():
        logger.warning(f"{NAME} names {pointed}, which the latest run here did not write.")
    history = own if pointed in own or (own and not pointed) else by_age(folder)
    if pointed in history:  # the user may have pointed it back
        history = history[: history.index(pointed)]
    elif not pointed and history:
        logger.warning(f"{folder / NAME} is missing or empty. Trying the newest file.")
    return [*filter(None, [pointed]), *reversed(history)]
