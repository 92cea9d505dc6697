"""Process groups, named by their ranks."""

import weakref
from typing import Any

import torch.distributed as dist

from d2dist.distributed import identity, world
from d2dist.distributed.headers import Group
from d2dist.errors import is_int

# Keyed by a group that lasts as long as the world, since an evaluation may replace the default one.
_made: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()


def new_group(ranks: Any) -> Any:
    """The process group of `ranks`, made only once. With no process group, the list itself.

    All ranks must make the first call for a list, members or not. A non-member gets
    `GroupMember.NON_GROUP_MEMBER`, with which each collective acts as in a lone process.
    """
    if isinstance(ranks, dist.ProcessGroup):
        return ranks
    if not dist.is_initialized():
        _members(ranks, size=None)
        return ranks
    made = _made.setdefault(world.current.own if world.current else dist.group.WORLD, {})
    try:
        return made[_members(ranks, dist.get_world_size())]
    except (KeyError, ValueError):
        pass
    everyone = Group(dist.group.WORLD)
    size = len(everyone.ranks)
    headers = everyone.exchange("new_group", lambda: {"ranks": _members(ranks, size)})
    everyone.agree(headers, "the new group's ranks", lambda each: list(each["ranks"]))
    members = tuple(headers[0]["ranks"])
    options: dict[str, Any] = {"timeout": world.current.timeout} if world.current else {}
    made[members] = dist.new_group(list(members), **options)
    return made[members]


def as_group(group: Any) -> Group:
    """The `Group` for a `group=` argument. A bad argument raises on this rank alone."""
    if group is None:
        return Group(dist.group.WORLD)
    if not (isinstance(group, dist.ProcessGroup) or _is_non_member(group)):
        _members(group, identity.get_world_size() if dist.is_initialized() else 1)
        group = new_group(group)
    return Group(group if isinstance(group, dist.ProcessGroup) else None)


def _is_non_member(group: Any) -> bool:
    return type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER


def _members(ranks: Any, size: int | None) -> tuple[int, ...]:
    def valid(rank: Any) -> bool:
        return is_int(rank) and rank >= 0 and (size is None or rank < size)

    listed = isinstance(ranks, list | tuple | range) and len(ranks) > 0
    if not (listed and all(map(valid, ranks)) and len(set(ranks)) == len(ranks)):
        upto = "" if size is None else f" from 0 to {size - 1}"
        raise ValueError(f"A group must be a list of distinct integer ranks{upto}, not {ranks!r}.")
    return tuple(sorted(map(int, ranks)))
