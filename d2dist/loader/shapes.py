"""Works out the shape that a mapper will give a draw, without opening its image."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from omegaconf import ListConfig

from d2dist import d2compat, rng
from d2dist.batching.cost import Padding
from d2dist.batching.shuffle import derive
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.forking import ForkFailed, in_a_fork
from d2dist.loader.dry_run import PROBE_TIMEOUT_S, DryRun, Shape, lightened, with_every_branch
from d2dist.loader.libraries import OwnGenerators, as_augmentations

logger = logging.getLogger(__name__)

# A wrong guess at a mapper that tosses a coin can be right half the time.
_PROBES = 12
_NO_LIST = "it holds no list of augmentations that explains its output"
_OWN_GENERATOR = "they do not follow from the global generators of NumPy, Python and torch"

HOW_TO_STATE_SHAPES = "A mapper can state its shapes with a method output_shape(height, width)."


@dataclass(frozen=True)
class Predictor:
    """Turns image sizes and the seeds of their draws into shapes, as `ByShape` needs."""

    shape_of: Callable[[int, int], Shape]
    numpy_only: bool = False
    generators: OwnGenerators = field(default_factory=OwnGenerators)

    def __call__(self, sizes: np.ndarray, seeds: np.ndarray, strict: bool = False) -> np.ndarray:
        seed_generators = rng.seed_numpy if self.numpy_only else rng.seed_all
        shapes = []
        with rng.preserved():
            for (height, width), seed in zip(sizes.tolist(), seeds.tolist(), strict=True):
                seed_generators(seed)
                if not self.numpy_only:
                    self.generators.seed(seed)
                try:
                    shapes.append(self.shape_of(height, width))
                except Exception:
                    if strict:
                        raise
                    # A rare branch may need real pixels. That must cost some padding, not the run.
                    shapes.append((height, width))
        return np.array(shapes, np.int64).reshape(-1, 2)

    def aside(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Predict shapes, running user code in a fork so that later workers inherit no changes."""
        return self(sizes, seeds) if self.numpy_only else in_a_fork(lambda: self(sizes, seeds))


def _toss_a_coin(heads: DryRun, tails: DryRun, height: int, width: int) -> Shape:
    return (heads if np.random.rand() > 0.5 else tails)(height, width)


class _Unpredictable(Exception):
    """The mapper's shapes cannot be predicted, for the reason in the message."""


def find_predictor(
    mapper: Any, sizes: np.ndarray, load_sample: Callable[[int, int], Any]
) -> Predictor | None:
    """A predictor of `mapper`'s shapes, or None, with a warning, if they cannot be known.

    A mapper that states its shapes is believed, and so is a `DatasetMapper`. For any other, this
    guesses how it uses the augmentations that it holds, and tries the guesses on a few images.
    All that runs a user's code happens in a fork.

    Args:
        load_sample: runs the mapper on the sample at an index, under a seed.
    """
    if mapper is None:
        return Predictor(DryRun([]), numpy_only=True)
    try:
        return _find(mapper, sizes, load_sample)
    except (_Unpredictable, ForkFailed) as reason:
        logger.warning(
            f"The shapes that {_name_of(mapper)} gives cannot be planned: {reason}. Images are "
            f"grouped by aspect ratio instead, with more padding. {HOW_TO_STATE_SHAPES}"
        )
        return None


def _find(mapper: Any, sizes: np.ndarray, load_sample: Callable[[int, int], Any]) -> Predictor:
    generators, states_shapes = OwnGenerators(mapper), callable(getattr(mapper, "output_shape", 0))
    lists = [] if states_shapes else [lightened(each) for each in _augmentation_lists(mapper)]
    is_believed = states_shapes or (isinstance(mapper, DatasetMapper) and len(lists) == 1)
    if states_shapes:
        guesses = branches = [Predictor(mapper.output_shape, generators=generators)]
    else:
        runs = [(run, False) for run in with_every_branch(itertools.chain(*lists))]
        found: Any = [[*_guesses(lists)], runs]
        try:  # use copies, so that planning leaves the mapper's generators and caches alone
            found, generators = copy.deepcopy((found, generators))
        except Exception as error:
            raise _Unpredictable(f"its augmentations cannot be copied ({error})") from None
        generators.skip_pixel_work()
        guesses, branches = ([Predictor(f, own, generators) for f, own in part] for part in found)

    def choose() -> int | str:
        indices, seeds = _probes(len(sizes))
        for each in branches:
            first, again = (each(sizes[indices[:_PROBES]], seeds[:_PROBES]) for _ in range(2))
            if not np.array_equal(first, again):
                return _OWN_GENERATOR
        return _best_guess(guesses, sizes, None if is_believed else load_sample)

    is_inert = is_believed and not branches  # only detectron2's own augmentations would run
    chosen = choose() if is_inert else in_a_fork(choose, PROBE_TIMEOUT_S) if guesses else _NO_LIST
    if isinstance(chosen, str):
        raise _Unpredictable(chosen)
    return guesses[chosen]


def _best_guess(
    guesses: list[Predictor], sizes: np.ndarray, load_sample: Callable[[int, int], Any] | None
) -> int | str:
    """The number of the first guess that holds, or why none does."""
    indices, seeds = _probes(len(sizes))
    reason, expected = _NO_LIST, {}
    for number, guess in enumerate(guesses):
        try:
            shapes = guess(sizes[indices], seeds, strict=True).tolist()
        except Exception as error:
            reason = f"an augmentation needs more than the image's size ({error!r})"
            continue
        if guess.numpy_only or shapes == guess(sizes[indices], seeds).tolist():
            expected[number] = shapes
        else:
            reason = _OWN_GENERATOR
    if load_sample is None:
        return min(expected, default=reason)
    logging.disable()  # this runs in a fork, so the rank's own logging stays on
    tried = 0
    for place, (index, seed) in enumerate(zip(indices.tolist(), seeds.tolist(), strict=True)):
        if not expected or tried == _PROBES:
            break
        try:
            shape = image_shape(load_sample(index, seed))
        except Exception as error:  # training will meet this error again, and explain it
            reason = reason if tried else f"it fails on the images that were tried ({error!r})"
            continue
        if shape:
            expected = {n: each for n, each in expected.items() if tuple(each[place]) == shape}
            tried += 1
    return min(expected, default=reason) if tried else reason


def agreed_predictor(
    mapper: Any, sizes: np.ndarray, load_sample: Callable[[int, int], Any]
) -> Predictor | None:
    """`find_predictor` on every rank, or None on all if their predictions differ.

    Ranks that made different plans would repeat and miss samples.
    """
    find = functools.cache(lambda: find_predictor(mapper, sizes, load_sample))
    indices, seeds = _probes(len(sizes))
    views = on_all_ranks(lambda: (found := find()) and found.aside(sizes[indices], seeds).tolist())
    if all(view == views[0] for view in views):
        return find()
    logger.warning(
        f"The ranks expect different shapes from {_name_of(mapper)}, so it must differ "
        f"between them. Images are grouped by aspect ratio instead."
    )
    return None


def aspect_ratios(sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Shapes for an unknown mapper: all images at one scale, so only their ratios differ."""
    return np.minimum(800.0 * sizes / sizes.min(axis=1, keepdims=True), 8000).astype(np.int64)


def _probes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and seeds of some draws, with many to spare, since a mapper may refuse some."""
    indices = np.array([derive(0, "probe", n) % size for n in range(10 * _PROBES)])
    return indices, np.array([derive(0, "probe seed", n) for n in range(len(indices))], np.uint64)


def _augmentation_lists(mapper: Any) -> list[list[Any]]:
    lists, pipelines = [], []
    for value in getattr(mapper, "__dict__", {}).values():
        if type(value) is T.AugmentationList:
            lists.append(list(value.augs))
        elif isinstance(value, list | tuple | ListConfig) and len(value):
            if all(isinstance(each, T.Augmentation | T.Transform) for each in value):
                lists.append(list(value))
        elif isinstance(value, T.Augmentation):
            lists.append([value])
        elif augmentations := as_augmentations(value):
            pipelines.append(augmentations)
    return lists + pipelines


def _guesses(lists: Sequence[list[Any]]) -> Iterator[tuple[Callable, bool]]:
    """The ways in which the mappers of detectron2, detrex, DETR and Mask2Former use their lists."""
    runs = [DryRun(each) for each in lists]
    for run in runs:
        yield run, run.numpy_only
    for first, second in itertools.permutations(range(len(lists)), 2):
        chained = DryRun(lists[first] + lists[second])
        spliced = DryRun(lists[first][:-1] + lists[second] + lists[first][-1:])
        numpy_only = chained.numpy_only and spliced.numpy_only and runs[first].numpy_only
        for tails in (runs[second], spliced):
            yield functools.partial(_toss_a_coin, runs[first], tails), numpy_only
        yield chained, numpy_only


def image_shape(sample: Any) -> Shape | None:
    """The shape of a mapped sample's image, if it has one."""
    image = sample.get("image") if isinstance(sample, dict) else None
    shape: Sequence[int] = getattr(image, "shape", ())
    return (int(shape[-2]), int(shape[-1])) if len(shape) >= 2 else None


def padding_of(model: Any) -> Padding:
    """How `model` pads its batches."""
    model = getattr(model, "module", model)
    backbone = getattr(model, "backbone", None)
    divisibility = getattr(model, "size_divisibility", getattr(backbone, "size_divisibility", 0))
    return Padding(max(1, divisibility or 0), d2compat.square_size(backbone))


def _name_of(mapper: Any) -> str:
    return getattr(mapper, "__qualname__", type(mapper).__qualname__)
