"""SLURM's compressed lists, expanded without scontrol, which containers often lack."""

import itertools
import math
import re

from d2dist.errors import LaunchError

MOST_HOSTS = 1_000_000

_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = re.compile(r"([0-9]{1,7})(?:\(x([0-9]{1,7})\))?")

_Part = list[tuple[range, int]]  # ranges of numbers, each with the width that zeros pad it to


def expand_hosts(hostlist: str) -> list[str]:
    """What `scontrol show hostnames` prints: `n[08-10],gpu7` gives n08, n09, n10 and gpu7."""
    if re.search(r"[\[\]]", _ENTRY.sub("", hostlist)):
        raise _refusal(hostlist, "its brackets do not match")
    entries = [re.split(r"\[(.*?)\]", entry) for entry in _ENTRY.findall(hostlist)]
    numbers = [[_ranges(part, hostlist) for part in entry[1::2]] for entry in entries]
    count = sum(math.prod(sum(len(r) for r, _ in part) for part in parts) for parts in numbers)
    if count > MOST_HOSTS:
        raise _refusal(hostlist, f"it names {count:,} hosts, and the limit is {MOST_HOSTS:,}")
    hosts = []
    for entry, parts in zip(entries, numbers, strict=True):
        spelt = [[f"{n:0{width}d}" for span, width in part for n in span] for part in parts]
        for choice in _in_slurm_order(spelt):
            hosts.append("".join(itertools.chain(*zip(entry[::2], [*choice, ""], strict=True))))
    return hosts


def expand_counts(counts: str) -> list[int]:
    """The number of tasks on each node: `2(x3),1` gives 2, 2, 2 and 1."""
    expanded: list[int] = []
    for part in counts.split(","):
        match = _COUNT.fullmatch(part)
        if not match or len(expanded) + int(match[2] or 1) > MOST_HOSTS:
            raise LaunchError(f"Cannot read SLURM's task counts {counts!r}. Expected e.g. 2(x3),1.")
        expanded += [int(match[1])] * int(match[2] or 1)
    return expanded


def _in_slurm_order(parts: list[list[str]]) -> list[tuple[str, ...]]:
    """All combinations. The last bracket varies fastest, then the first, the second and so on."""
    leading = [choice[::-1] for choice in itertools.product(*reversed(parts[:-1]))]
    return [(*head, *tail) for head in leading for tail in itertools.product(*parts[-1:])]


def _ranges(text: str, hostlist: str) -> _Part:
    ranges = []
    for piece in text.split(","):
        match = _RANGE.fullmatch(piece)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _refusal(hostlist, f"{piece!r} is not a number or a rising range")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


def _refusal(hostlist: str, reason: str) -> LaunchError:
    return LaunchError(
        f"Cannot expand the host list {hostlist[:200]!r}: {reason}. Check that nothing overwrites "
        f"SLURM's variables."
    )
