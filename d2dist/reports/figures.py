"""The style that all of d2dist's pictures share, and their saving."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d2dist.errors import ConfigError

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    # A name of the user's is no formula, even with a $ in it.
    "text.parse_math": False,
    "text.usetex": False,
}


@contextlib.contextmanager
def figure_saved_to(path: str | Path, height: float) -> Iterator[Any]:
    from matplotlib import rc_context  # slow to import, and seldom needed
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        yield (figure := Figure(figsize=(11, height), dpi=110, layout="constrained"))
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot write {path}: {error}") from None
