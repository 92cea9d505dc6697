"""`build_train_loader`: from the stock builder's arguments to a plan."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from detectron2.data import build_detection_train_loader
from detectron2.utils import comm
from torch.utils.data import DataLoader, IterableDataset

from d2dist import d2compat
from d2dist.batching.cost import Padding
from d2dist.batching.grouping import ByLength, ByShape, Grouping
from d2dist.batching.micro_batches import require_workable
from d2dist.compat import prepare_for_workers
from d2dist.distributed import identity
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.errors import (
    ConfigError,
    DataError,
    did_you_mean,
    require_choice,
    require_even_split,
    require_int,
)
from d2dist.loader import inspection
from d2dist.loader.bad_samples import BadSamples
from d2dist.loader.inspection import Unplannable
from d2dist.loader.mapping import SeededMapper
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.sampling import Sampling, interpret
from d2dist.loader.shapes import agreed_predictor, aspect_ratios, find_predictor
from d2dist.loader.sizes import read_lengths
from d2dist.loader.unplanned import NamingMapper
from d2dist.settings import GROUPINGS
from d2dist.streams.loader import StreamLoader

logger = logging.getLogger(__name__)

LARGE_WINDOW = 2000
_FALLBACK = (
    "So d2dist falls back to the stock loader, which pads more and does not resume exactly. It "
    "plans a dataset of fixed dicts, the same on all ranks, that each give a height and a width."
)
_SET_BY_THE_PLAN = {"batch_size", "batch_sampler", "shuffle"}


class _Ranks(NamedTuple):
    rank: int
    world_size: int
    alone: bool  # this process only acts as that rank, and must not communicate

    def all_do(self, work: Callable[[], Any]) -> Any:
        """This rank's result of `work`, or the error of any rank's."""
        own = functools.cache(work)
        if not self.alone:
            on_all_ranks(lambda: own() is None)
        return own()


def build_train_loader(
    dataset: Any,
    *,
    mapper: Callable | None,
    total_batch_size: int,
    sampler: Any = None,
    num_workers: int = 0,
    seed: int | None = None,
    start_step: int = 0,
    group_by: str = "shape",
    length: str | Callable[[Any], float] | None = None,
    window_steps: int | None = None,
    size_divisibility: int = 32,
    square_size: int = 0,
    split_guard: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
    aspect_ratio_grouping: bool = True,
    collate_fn: Callable[[list], Any] | None = None,
    max_bad_samples: int = 0,
    **loader_options: Any,
) -> Iterable:
    """detectron2's `build_detection_train_loader`, with batches planned to need little padding.

    The global batch of a step, augmentations included, depends on the dataset, these arguments
    and the step, but not on the number of workers. Nor on that of ranks, except that unsplit
    batches each get one orientation where they would pad more than stock's. `Trainer` runs a step
    in micro-batches, and any other trainer gets one flat list. Every rank must call this.

    Args:
        sampler: one of detectron2's keeps its meaning. Any other gives this rank's own samples.
        seed: by default the sampler's, or else one that the main rank draws.
        start_step: the first step to give. Earlier ones are not loaded.
        group_by: "shape" after augmentation, "length", or "stock" for detectron2's own loader.
        length: for "length": a key of the dataset dicts, or a function of a dict.
        window_steps: how many steps are regrouped together. 1 is a plain random draw. More pads
            less, and can cost AP. The default is 1 by shape, and 2000 by length.
        size_divisibility, square_size: how the model pads a batch.
        split_guard: refuse an `IterableDataset` whose items repeat across ranks or workers.
        rank, world_size: act as this rank, with no communication. By default, the process group's.
        aspect_ratio_grouping: false never groups by orientation.
        max_bad_samples: how many unreadable samples may be replaced.
        loader_options: for torch's `DataLoader`, such as `pin_memory`.
    """
    require_choice("group_by", group_by, GROUPINGS)
    require_int("start_step", start_step, 0)
    warn_of_few_cpus(require_int("num_workers", num_workers, 0))
    prepare_for_workers()
    ranks = _find_ranks(rank, world_size)
    if per_rank := loader_options.pop("single_gpu_batch_size", None):  # the main branch's
        total_batch_size = per_rank * ranks.world_size
    max_bad = require_int("max_bad_samples", max_bad_samples, 0)
    total = require_int("total_batch_size", total_batch_size, 1)
    require_workable(None, total, ranks.world_size)

    def stock(dataset: Any) -> Iterable:
        require_even_split(total, ranks.world_size)
        if max_bad:
            logger.warning("max_bad_samples has no effect, since the batches are not planned.")
        return build_detection_train_loader(
            dataset,
            mapper=None if mapper is None else NamingMapper(mapper),
            sampler=sampler,
            total_batch_size=total,
            num_workers=num_workers,
            aspect_ratio_grouping=aspect_ratio_grouping,
            collate_fn=collate_fn,
            **d2compat.stock_loader_options(loader_options),
        )

    if isinstance(dataset, IterableDataset):
        logger.info("The dataset is a stream, so its batches are not planned.")
        return StreamLoader(dataset, stock, num_workers, split_guard)
    _check(dataset, group_by, length)
    if group_by == "stock":
        return stock(dataset)

    by_shape, together = group_by == "shape", not ranks.alone and ranks.world_size > 1
    grouping: Grouping
    try:
        ranks.all_do(lambda: inspection.require_plain_records(dataset, needs_sizes=by_shape))
        records, survey = inspection.survey(dataset, together=together, read_headers=by_shape)
        load_sample = SeededMapper(records, mapper, survey.sizes)
        if by_shape:
            ranks.all_do(lambda: inspection.warn_of_missing_paths(records))
            sizes = ranks.all_do(
                lambda: inspection.planning_sizes(records, survey, mapper, may_be_bad=max_bad > 0)
            )
            padding = Padding(size_divisibility, square_size)
            grouping = _by_shape(mapper, sizes, load_sample, padding, ranks)
        else:
            lengths = functools.partial(read_lengths, records, length or "")
            grouping = ByLength(ranks.all_do(lambda: inspection.read(records, lengths)))
    except Unplannable as reason:
        logger.warning(f"{reason} {_FALLBACK}")
        return stock(dataset)
    sampling = interpret(sampler, len(dataset), total, ranks.rank, ranks.world_size)
    is_drawn = seed is None and sampling.seed in (None, *sampling.drawn_seeds.values())
    seed = sampling.seed if seed is None else seed
    loader = PlannedLoader(
        sampling,
        grouping,
        load_sample,
        description={
            "dataset": str(survey),
            "sampler": sampling.description,
            "total_batch_size": total,
            "group_by": group_by,
        },
        annotations=survey.annotations,
        seed=_draw_seed(ranks) if seed is None else require_int("seed", seed, 0),
        seed_was_drawn=is_drawn,
        window_steps=_choose_window(window_steps, group_by, sampling),
        window_was_given=window_steps is not None,
        stock_orients=aspect_ratio_grouping,
        start_step=start_step,
        rank=ranks.rank,
        alone=ranks.alone,
        bad_samples=BadSamples(max_bad),
        collate_fn=collate_fn,
        loader_options=_torch_options(num_workers, loader_options),
    )
    window = min(loader.window_steps, loader.planner.order.steps_per_epoch)
    windows = f", in windows of up to {window} steps" if window > 1 else ""
    logger.info(
        f"Planning batches of {total} from {len(dataset)} samples by {group_by}{windows}. "
        f"Seed: {loader.seed}."
    )
    return loader


def warn_of_few_cpus(num_workers: int) -> None:
    cpus = identity.fewest_cpus()
    if cpus is not None and cpus < num_workers and comm.is_main_process():
        _warn_once(
            f"A rank has {cpus} CPU{'s' * (cpus > 1)} for its {num_workers} loader workers, so it "
            f"may wait for data. Give each rank {num_workers + 1}, with --cpus-per-task on both "
            f"sbatch and srun, or lower dataloader.train.num_workers."
        )


_warn_once = functools.cache(logger.warning)


def _find_ranks(rank: int | None, world_size: int | None) -> _Ranks:
    size = require_int("world_size", comm.get_world_size() if world_size is None else world_size, 1)
    own = require_int("rank", comm.get_rank() if rank is None else rank, 0, size - 1)
    return _Ranks(own, size, alone=(rank, world_size) != (None, None))


def _check(dataset: Any, group_by: str, length: Any) -> None:
    if not len(dataset):
        raise DataError("The training dataset is empty. Check its annotation file and filters.")
    if group_by == "length" and length is None:
        raise ConfigError(
            "group_by=length needs d2dist.sampler.length: a key of the dataset dicts, or a "
            "function of a dict."
        )


def _by_shape(
    mapper: Any, sizes: np.ndarray, load_sample: SeededMapper, padding: Padding, ranks: _Ranks
) -> ByShape:
    predictor = (find_predictor if ranks.alone else agreed_predictor)(mapper, sizes, load_sample)
    return ByShape(sizes, predictor or aspect_ratios, padding if predictor else Padding(1))


def _draw_seed(ranks: _Ranks) -> int:
    return int(np.random.randint(2**31) if ranks.alone else comm.shared_random_seed())


def _choose_window(given: int | None, group_by: str, sampling: Sampling) -> int:
    if given is None:
        return LARGE_WINDOW if group_by == "length" and sampling.shuffles else 1
    if require_int("window_steps", given, 1) > 1 and group_by == "shape":
        logger.warning(
            f"window_steps={given} gives each step images of similar shape and scale. That can "
            f"cost several points of AP, and how many cannot be known in advance. Without it, "
            f"steps are random draws."
        )
    return int(given)


def _torch_options(num_workers: int, options: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(DataLoader).parameters.keys() - _SET_BY_THE_PLAN
    for name in options.keys() - known:
        hint = did_you_mean(name, [*inspect.signature(build_train_loader).parameters, *known])
        raise ConfigError(
            f"build_train_loader has no argument {name!r}.{hint} Remove it from "
            f"dataloader.train, or keep that config's own loader."
        )
    idle = {"drop_last", "generator", "in_order"}  # the plan has whole batches, in its own order
    if not num_workers:  # torch would refuse these
        idle |= {"prefetch_factor", "persistent_workers"}
    return {"num_workers": num_workers} | {k: v for k, v in options.items() if k not in idle}
