"""Finds the ranks that hold the others up, and a wait for data that they all share. No torch."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from d2dist.cluster.topology import spans
from d2dist.errors import first_few

# A finding must hold in each of this many periods in a row. It then stands while it holds in most.
_PERIODS = 5
_FEWEST_STEPS, _PERIOD_S = 6, 6  # of a period, unless the run is too short for that many seconds
_SLOW = 1.2  # healthy GPUs of one model differ by several percent
_SLOW_MAPPER = 1.5
_DATA_SHARE = 0.2
_NEGLIGIBLE_S = 0.005  # in a step. The scheduler alone can cost a rank that much
_LIKE_WORK = 0.05  # a step that is this much smaller than another still counts as no smaller
_MOST_PEERS, _MOST_COMPARED = 16, 12  # ranks, and steps of a period. This bounds the rule's cost


class StepTimes(NamedTuple):
    """What each rank measured in a step, in rank order. Zero is unknown."""

    wall: np.ndarray  # seconds until it had ended the step, and loaded the next batch
    starting: np.ndarray  # seconds from the end of the step before to the first pass
    computing: np.ndarray  # seconds in the passes, without the known waits for other ranks
    waiting: np.ndarray  # seconds that it waited for its batch
    mapping: np.ndarray  # seconds that its workers spent on a batch
    # The size of its work.
    padded_pixels: np.ndarray
    largest_pass: np.ndarray  # its padded pixels
    planned_size: np.ndarray  # its samples' pixels or lengths, which a collated batch hides


class Stragglers:
    """Judges the latest periods of steps, and keeps its findings.

    Args:
        nodes: each rank's node, or None where that is not known.
        steps: how many the attempt has to train.
    """

    def __init__(self, nodes: Sequence[str | None], steps: int) -> None:
        self.slow_ranks: list[dict[str, Any]] | None = None  # None until enough steps have passed
        self.data_wait: dict[str, Any] | None = None  # its `share` of the time
        self.mapping_share = 0.0  # the time in a rank's mapper, over that of its steps
        self._nodes, self._most_steps = nodes, steps // _PERIODS**2
        self._periods: deque[StepTimes] = deque(maxlen=_PERIODS)  # each as its mean step
        # Each period's mean step, by the maximum over the ranks. The last rank sets the pace.
        self._maxima: deque[StepTimes] = deque(maxlen=_PERIODS)
        self._head_starts: deque[np.ndarray] = deque(maxlen=_PERIODS)
        self._samples: deque[np.ndarray] = deque(maxlen=_PERIODS)  # some steps of each period
        self._steps: list[StepTimes] = []
        self._seconds = 0.0

    def add(self, step: StepTimes) -> bool:
        """Returns whether the findings were made anew."""
        self._steps.append(step)
        self._seconds += step.wall.max()
        is_long = self._seconds >= _PERIOD_S or len(self._steps) >= self._most_steps
        if len(self._steps) < _FEWEST_STEPS or not is_long:
            return False
        steps = StepTimes(*np.array(self._steps).swapaxes(0, 1))
        self._periods.append(StepTimes(*np.mean(steps, axis=1)))
        self._maxima.append(StepTimes(*np.max(steps, axis=2).mean(axis=1)))
        self._head_starts.append(_head_starts(steps).mean(axis=0))
        self._samples.append(np.array(steps)[:, _spread(len(self._steps), _MOST_COMPARED)])
        self._steps, self._seconds = [], 0.0
        if len(self._periods) < _PERIODS:
            return False
        periods = StepTimes(*np.array(self._periods).swapaxes(0, 1))
        self.slow_ranks = self._slow_ranks(periods)
        self.data_wait = self._data_wait(periods)
        return True

    def _slow_ranks(self, periods: StepTimes) -> list[dict[str, Any]]:
        if not periods.computing.all():
            return []
        usual = StepTimes(*map(_usual, periods))
        expected = self._expected("computing", periods, usual, _SLOW)
        computing = np.maximum(0, periods.computing - self._head_starts - expected)
        # Among equal loaders that cannot keep up, the barely slowest one does all the waiting,
        # since the others load ahead meanwhile. So a wait counts only if the mapper is slow too.
        mapping = self._expected("mapping", periods, usual, _SLOW_MAPPER)
        maps_slowly = periods.mapping > _SLOW_MAPPER * mapping
        loading = np.maximum(0, periods.waiting - usual.waiting) * maps_slowly
        ratios = 1 + (computing + loading) / (expected + usual.waiting)
        is_slow = (ratios > _SLOW) & (computing + loading > _NEGLIGIBLE_S)
        named = {each["rank"] for each in self.slow_ranks or ()}
        return [
            {
                "rank": rank,
                "node": self._nodes[rank],
                "ratio": round(float(np.median(ratios[:, rank])), 2),
                "cause": "loading" if (loading - computing)[:, rank].sum() > 0 else "computing",
            }
            for rank in is_slow.any(axis=0).nonzero()[0].tolist()
            if _holds(is_slow[:, rank], held=rank in named)
        ]

    def _expected(self, task: str, periods: StepTimes, usual: StepTimes, slow: float) -> np.ndarray:
        """The seconds that a healthy rank would need for each rank's `task`, in each period.

        Larger work excuses a rank. Smaller work does not accuse it, since nobody waits for it then.
        """
        taken, least = getattr(periods, task), getattr(usual, task)
        expected = np.maximum(least, taken)
        for rank in ((taken > slow * least).mean(axis=0) > 0.5).nonzero()[0]:
            slowdown = _slowdown_on_like_work(self._samples, task, rank)
            expected[:, rank] = np.maximum(least[:, 0], taken[:, rank] / slowdown)
        return expected

    def _data_wait(self, periods: StepTimes) -> dict[str, Any] | None:
        """The wait of a rank that is slow in loading is left out, as a finding of its own."""
        maxima = StepTimes(*np.transpose(self._maxima))
        waits, wall = maxima.waiting, maxima.wall
        if loading := [
            each["rank"] for each in self.slow_ranks or () if each["cause"] == "loading"
        ]:
            waits = np.delete(periods.waiting, loading, axis=1).max(axis=1)
        self.mapping_share = maxima.mapping.sum() / wall.sum()
        is_long = (waits > _DATA_SHARE * wall) & (waits > _NEGLIGIBLE_S)
        if not _holds(is_long, held=self.data_wait is not None):
            return None
        return {"share": round(min(1.0, float(waits.sum() / wall.sum())), 2)}


def describe_slow_ranks(slow_ranks: list[dict[str, Any]]) -> str:
    by_place: dict[tuple[str | None, str], list[dict[str, Any]]] = {}
    for each in slow_ranks:
        by_place.setdefault((each["node"], each["cause"]), []).append(each)
    sentences = []
    for (node, cause), found in by_place.items():
        ranks, ratio = spans(each["rank"] for each in found), max(each["ratio"] for each in found)
        who = f"Ranks {ranks}" if found[1:] else f"Rank {ranks}"
        takes = "are slow in {}: they take up to" if found[1:] else "is slow in {}: it takes"
        sentences.append(
            f"{who}{f' ({node})' if node else ''} {takes.format(cause)} {ratio:.1f}x as long as "
            f"the others for a step."
        )
    nodes = ",".join(dict.fromkeys(node for node, _ in by_place if node))
    advice = f" All ranks wait for that. Submit with --exclude={nodes}" if nodes else ""
    return first_few(sentences, 8, " ") + advice


def describe_data_wait(wait: dict[str, Any]) -> str:
    return f"Steps spend {wait['share']:.0%} of their time waiting for data. {wait['advice']}"


def _head_starts(steps: StepTimes) -> np.ndarray:
    """How long each rank's passes may have waited, unseen, for a rank that began them later."""
    ahead = steps.starting.max(axis=1, keepdims=True) - steps.starting
    return np.minimum(ahead, steps.computing - steps.computing.min(axis=1, keepdims=True))


def _slowdown_on_like_work(samples: Sequence[np.ndarray], task: str, rank: int) -> np.ndarray:
    """For each period, how many times as long `rank` took as other ranks did for as much work.

    How time grows with size depends on the model. So each of the rank's steps is compared with each
    other rank's closest step that is no smaller, in any period. With no such step, the result is 1.
    """
    steps = StepTimes(*np.concatenate(list(samples), axis=1))
    sizes = np.log(np.stack([steps.padded_pixels, steps.largest_pass, steps.planned_size]) + 1e-9)
    seconds, others = getattr(steps, task), np.delete(np.arange(sizes.shape[2]), rank)
    peers = others[_spread(len(others), _MOST_PEERS)]
    # The axes are the kind of size, the rank's step, the peer's step and the peer.
    excess = sizes[:, None, :, peers] - sizes[:, :, None, rank, None]
    is_enough = (excess >= -_LIKE_WORK).all(axis=0)
    apart = np.abs(np.subtract.outer(*[np.arange(len(seconds))] * 2))  # in time, which breaks ties
    distances = np.abs(excess).sum(axis=0) + 1e-6 * apart[..., None]
    closest = np.where(is_enough, distances, np.inf).argmin(axis=1)
    theirs = np.sort(np.where(is_enough.any(axis=1), seconds[closest, peers], np.inf), axis=1)
    healthy = theirs[np.arange(len(theirs)), (np.isfinite(theirs).sum(axis=1) - 1) // 2]
    both = np.where(np.isfinite(healthy), [seconds[:, rank], healthy], 0)
    starts = np.cumsum([0, *(each.shape[1] for each in samples)])[:-1]
    own, healthy = np.add.reduceat(both, starts, axis=1) + 1e-9
    return np.maximum(1, own / healthy)


def _spread(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _usual(values: np.ndarray) -> np.ndarray:
    """The lower median over the ranks, which is a healthy rank's if half of them are."""
    middle = (values.shape[1] - 1) // 2
    return np.sort(values, axis=1)[:, middle : middle + 1]


def _holds(in_each_period: np.ndarray, *, held: bool) -> bool:
    return bool(in_each_period.mean() > 0.5 if held else in_each_period.all())
