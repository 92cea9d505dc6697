"""Keeps a config's secrets out of checkpoints, logs and reports.

A name may get a value hidden from a reader. It never decides whether two values are equal.
"""

import functools
import hashlib
import json
import re
from typing import Any

_NAMES_OF_CREDENTIALS = re.compile(r"token|secret|passw(or)?d|credentials|(api|access)_?key")
_NAMES_OF_LONG_CREDENTIALS = re.compile(r"(^|_)(key|pass|pat|auth|cookie)($|_)")  # or of "giou"
_LONG = 16
_PASSWORD_IN_A_URL = re.compile(r"://[^/@]+@")


def is_concealed(value: Any) -> bool:
    return isinstance(value, dict) and "digest" in value


def concealed(key: str, value: Any) -> dict[str, Any]:
    """A stand-in for `value` that holds none of its text, and compares as it does."""
    if is_concealed(value):
        return value
    details = value if isinstance(value, dict) else {}
    digests = {name: details[name] for name in details.keys() & {"contents", "source"}}
    return {"digest": _slow_digest(key, text_of(value)), **digests}


def without_text(values: dict[str, Any]) -> dict[str, Any]:
    """A config's values as a checkpoint holds them. Any text may be a secret, so none is kept."""
    return {key: concealed(key, v) if _holds_text(v) else v for key, v in values.items()}


def displayable(key: str, value: Any) -> Any:
    """`value` for a log or a report, where what looks like a credential shows only as a digest."""
    if isinstance(value, dict):
        return value.get("path", value)
    if not isinstance(value, str):
        return value
    name = key.rpartition(".")[2].lower()
    is_long = len(value) >= _LONG and _NAMES_OF_LONG_CREDENTIALS.search(name)
    if is_long or _NAMES_OF_CREDENTIALS.search(name) or _PASSWORD_IN_A_URL.search(value):
        return {"object": "hidden", **concealed(key, value)}
    return value


def text_of(value: Any) -> str:
    """The text by which a value is compared. d2dist's own objects may move between its files."""
    if isinstance(value, dict) and (name := value.get("object")):
        name = name.removeprefix("builtins.")  # a class of the config's main file, and no other's
        return f"<d2dist.{name.rpartition('.')[2]}>" if name.startswith("d2dist.") else f"<{name}>"
    return json.dumps(value.get("path", value) if isinstance(value, dict) else value).strip('"')


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


@functools.cache
def _slow_digest(key: str, text: str) -> str:
    """Slow to compute and only 32 bits long, so that it shows a change and not the value."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), 20_000, 4).hex()
