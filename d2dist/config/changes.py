"""What differs between two configs' values. docs/formats.md lists the forms of a value."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from d2dist.config.roles import IGNORE, INITIAL_WEIGHTS, Role, role_of
from d2dist.config.secrets import concealed, displayable, is_concealed, text_of
from d2dist.errors import first_few

Values = dict[str, Any]
UNSET = {"object": "unset"}
A_FILE, IN_THE_OUTPUT_DIR = "file ", "${output_dir}"  # how a value's "contents" may start

# Before 0.4.0, values had no "contents", and were taken after d2dist had put its loader in.
_BEFORE_0_4 = "d2dist.before_0_4"
_SET_BY_D2DIST = [
    f"dataloader.train.{name}"
    for name in (
        "seed",
        "group_by",
        "length",
        "window_steps",
        "split_guard",
        "dataset.read_headers",
    )
]
_D2DISTS_LOADER = "<d2dist.build_train_loader>", "<d2dist.get_shared_dataset_dicts>"


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    role: Role = Role.TRAINING

    @property
    def is_plain(self) -> bool:
        """Whether both values are as a config would hold them, and not descriptions."""
        return not (isinstance(self.old, dict) or isinstance(self.new, dict))

    def __str__(self) -> str:
        old, new = shown(self.key, self.old), shown(self.key, self.new)
        if old == new or is_concealed(self.old):
            return f"{self.key} has changed, and is now {new}"
        return f"{self.key} was {old} and is now {new}"


def differences(
    old: Values | None, new: Values | None, keys: Iterable[str] | None = None
) -> list[Change]:
    """The changes from `old` to `new`, with their roles, in all or the given `keys`.

    Empty if either is unknown.
    """
    if not (old and new):
        return []
    changes, is_before_0_4 = [], _BEFORE_0_4 in old or _BEFORE_0_4 in new
    for key in (old | new) if keys is None else keys:
        before, now = old.get(key, UNSET), new.get(key, UNSET)
        if is_same(key, before, now) or (is_before_0_4 and _was_not_told_apart(key, before, now)):
            continue
        if is_concealed(now) and before != UNSET:  # 0.2 stored the environment's values
            before = concealed(key, before)
        role = Role.LOCATION if has_moved(before, now) else role_of(key, new.get(IGNORE) or ())
        changes.append(Change(key, before, now, role))
    return changes


def from_before_0_4(values: Values | None) -> Values | None:
    return values and {**values, _BEFORE_0_4: True}


def with_role(changes: Iterable[Change], *roles: Role) -> list[Change]:
    return [change for change in changes if change.role in roles]


def listed(changes: list[Change]) -> str:
    return first_few(changes, 8, "; ")


def is_same(key: str, one: Any, other: Any) -> bool:
    """Whether two values are equal in their text, their source and the file that they name.

    A directory's contents do not count here, since a run may write to it.
    """
    if one == other or UNSET in (one, other):
        return one == other
    sources = {_detail(value, "source") for value in (one, other)} - {""}
    contents = {_detail(value, "contents") for value in (one, other)}
    if len(sources) > 1 or sum(digest.startswith(A_FILE) for digest in contents) > 1:
        return False
    if is_concealed(one) or is_concealed(other):
        digests = {concealed(key, value)["digest"] for value in (one, other)}
        return len(digests) == 1 or None in digests  # 0.3.0 stored none for paths and tokens
    return text_of(one) == text_of(other)


def has_new_source(change: Change) -> bool:
    """Whether it is only an edit of a function or a class that has kept its name."""
    digests = {concealed(change.key, value)["digest"] for value in (change.old, change.new)}
    return len(digests) == 1 and _detail(change.new, "source") != ""


def has_moved(one: Any, other: Any) -> bool:
    """Whether two paths lead to the same contents, or to the same place in their runs' folders."""
    return _detail(one, "contents") == _detail(other, "contents") != ""


def places_in_the_output_dir(values: Values) -> dict[str, str]:
    """The keys whose values lie in the run's folder, each with the rest of its path."""
    contents = {key: _detail(value, "contents") for key, value in values.items()}
    return {
        key: place.removeprefix(IN_THE_OUTPUT_DIR)
        for key, place in contents.items()
        if place.startswith(IN_THE_OUTPUT_DIR)
    }


def shown(key: str, value: Any) -> str:
    if isinstance(value := displayable(key, value), dict):
        return f"a list of {value['items']}" if "items" in value else value.get("object", "hidden")
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _was_not_told_apart(key: str, before: Any, now: Any) -> bool:
    """Whether a difference is only due to how a release before 0.4.0 stored its values."""
    if key in (_BEFORE_0_4, *_SET_BY_D2DIST):
        return UNSET in (before, now)
    if key in INITIAL_WEIGHTS:  # by their file's name, of which a digest tells nothing now
        names = {text_of(value).rpartition("/")[2] for value in (before, now)}
        return len(names) == 1 or is_concealed(before)
    is_a_path_now = isinstance(before, str) and _detail(now, "contents") != ""
    return is_a_path_now or text_of(before) in _D2DISTS_LOADER or text_of(now) in _D2DISTS_LOADER


def _detail(value: Any, name: str) -> str:
    return value.get(name, "") if isinstance(value, dict) else ""
