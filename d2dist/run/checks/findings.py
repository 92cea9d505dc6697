"""What a check says. It yields any number of these, and an error that it raises is a refusal."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    text: str


class Note(Finding):
    """A plain fact, for the log."""


class Oddity(Finding):
    """Something that may be meant. It gets a warning, and `status` shows it."""


class Refusal(Finding):
    """Something that cannot be meant: what is wrong, where, and what to type."""


Findings = Iterator[Finding]


def how_to_overrule(name: str, skipped: tuple[str, ...] = ()) -> str:
    names = ",".join([*skipped, name])
    return f"To overrule the check {name}, set d2dist.checks.skip=[{names}]."
