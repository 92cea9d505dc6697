import collections
import dataclasses
import enum
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from d2dist.checkpoint.plain_types import from_plain, to_plain

Pair = collections.namedtuple("Pair", "low high")
Phase = enum.Enum("Phase", "WARM MAIN", module=__name__)


@dataclasses.dataclass(frozen=True)
class Window:
    values: collections.deque


class Owner:
    def __init__(self):
        self.counts = collections.defaultdict(lambda: collections.defaultdict(lambda: 7))
        self.sums = collections.defaultdict(lambda: np.zeros(2))


def stored_and_loaded(value, owners=()):
    torch.save(to_plain(value), file := io.BytesIO())
    return from_plain(*torch.load(io.BytesIO(file.getvalue()), weights_only=True), owners)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "value",
    [
        *(
            np.arange(6).reshape(2, 3).astype(each).T[::-1]
            for each in ("i4", "f2", "u2", ">f4", "?")
        ),
        *(np.zeros((0, 3), "u8"), np.array(2.5), np.array(["a", "bc"]), np.array([b"a"])),
        *(np.array([(1, 2.0)], [("a", "i1"), ("b", "f8")]), np.array(["2026-01-01"], "M8[D]")),
        np.array([[1], np.float32(2), None], object),
        *(np.float32(0.1), np.int64(3), np.bool_(True), np.str_("a"), np.complex64(1j)),
        np.random.RandomState(0).get_state(),
        {np.int64(1): [(1, np.ones(2))], (2, 3): {4}, frozenset([5]): b"\xff", Phase.WARM: b""},
        collections.OrderedDict(b=1, a=Pair(Phase.MAIN, Path("a/b"))),
        collections.defaultdict(list, a=[1]),
        Window(collections.deque([1, 2], maxlen=3)),
        OmegaConf.create({"a": [1, 2]}),
        {"tensor": torch.ones(2), "plain": [1, (2.0, None, "3")]},
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_state_comes_back_as_it_was(value):
    back = stored_and_loaded(value)
    assert (type(back), repr(back)) == (type(value), repr(value))


def test_a_lambda_is_taken_from_the_hook_that_has_it():
    (saved := Owner()).sums["a"] += 1
    back = stored_and_loaded(saved.sums, [Owner()])
    assert (back["a"].tolist(), back["new"].tolist()) == ([1, 1], [0, 0])
    saved.counts["a"]["b"] += 1
    assert stored_and_loaded(saved.counts, [Owner()])["a"]["new"] == 7


def test_a_name_in_a_file_calls_nothing(capsys):
    name = "builtins", "print"
    for kind, detail in [("enum", (name, "text")), ("namedtuple", name), ("dataclass", name)]:
        assert from_plain("text", (kind, detail, {}), []) == "text"
    assert from_plain({}, ("defaultdict", name, {}), []).default_factory is None
    assert not capsys.readouterr().out
