"""Gives an object of the script's a class of d2dist's. The script and its hooks still hold it."""

from collections.abc import Sequence
from typing import Any


def mix_in(built: Any, kind: type, bases: Sequence[type], *args: Any, **kwargs: Any) -> None:
    """Initialise `built` as a `kind`, and then give it a class that has `bases`."""
    former = type(built)
    built.__class__ = kind
    built.__init__(*args, **kwargs)
    bases = [b for b in bases if not any(o is not b and issubclass(o, b) for o in bases)]
    names = {"__module__": former.__module__, "__qualname__": former.__qualname__}
    built.__class__ = bases[0] if len({*bases}) == 1 else type(former.__name__, (*bases,), names)
