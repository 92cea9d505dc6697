"""`build_train_loader`: from the stock builder's arguments to a plan."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from detectron2.data import build_detection_train_loader
from detectron2.utils import comm
from torch.utils.data import IterableDataset

from d2dist import d2compat, rng
from d2dist.batching.cost import Padding
from d2dist.batching.grouping import ByLength, ByShape
from d2dist.batching.micro_batches import require_workable
from d2dist.compat import keep_forking_workers
from d2dist.distributed import identity
from d2dist.distributed.together import on_all_ranks
from d2dist.errors import ConfigError, DataError, require_choice, require_even_split, require_int
from d2dist.loader import sizes
from d2dist.loader.mapping import SeededMapper
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.sampling import Sampling, interpret
from d2dist.loader.shapes import agreed_predictor, aspect_ratios, find_predictor
from d2dist.loader.shared_dataset import Records, load_once_per_node, pack
from d2dist.loader.sizes import Survey, describes_images
from d2dist.settings import GROUPINGS
from d2dist.streams.loader import StreamLoader

logger = logging.getLogger(__name__)

LARGE_WINDOW = 2000
_FALLBACK = "so d2dist falls back to the stock loader."
_DATALOADER_OPTIONS = {
    *("pin_memory", "pin_memory_device", "prefetch_factor", "persistent_workers", "drop_last"),
    *("timeout", "worker_init_fn", "multiprocessing_context"),
}


class _Ranks(NamedTuple):
    rank: int
    world_size: int
    alone: bool  # this process only acts as that rank, and must not communicate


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
    **loader_options: Any,
) -> Iterable:
    """detectron2's `build_detection_train_loader`, with batches planned to need little padding.

    The global batch of a step, augmentations included, depends on the dataset, these arguments
    and the step, but not on the number of workers. Nor on that of ranks, except that unsplit
    batches on one or two ranks each get one orientation. `Trainer` runs a step in micro-batches,
    and any other trainer gets one flat list. Every rank must call this.

    Args:
        sampler: one of detectron2's keeps its meaning. Any other is taken as this rank's own
            order.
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
        loader_options: for torch's `DataLoader`, such as `pin_memory`.
    """
    require_choice("group_by", group_by, GROUPINGS)
    require_int("start_step", start_step, 0)
    warn_of_few_cpus(require_int("num_workers", num_workers, 0))
    keep_forking_workers()
    ranks = _find_ranks(rank, world_size)
    if per_rank := loader_options.pop("single_gpu_batch_size", None):  # the main branch's
        total_batch_size = per_rank * ranks.world_size
    total = require_int("total_batch_size", total_batch_size, 1)
    require_workable(None, total, ranks.world_size)

    def stock(dataset: Any) -> Iterable:
        require_even_split(total, ranks.world_size)
        return build_detection_train_loader(
            dataset,
            mapper=mapper,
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
    if not _can_plan(dataset, group_by, length):
        return stock(dataset)

    dataset, survey = _survey(dataset, ranks, read_headers=group_by == "shape")
    load_sample = SeededMapper(dataset, mapper, survey.sizes)
    if group_by == "shape" and not survey.sizes.all():
        logger.warning(f"Some samples have neither a size nor a file_name, {_FALLBACK}")
        return stock(dataset)
    grouping = (
        ByLength(sizes.read_lengths(dataset, length))
        if group_by == "length" and length is not None
        else _by_shape(mapper, load_sample, Padding(size_divisibility, square_size), ranks)
    )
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
        alone=ranks.alone,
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


def _can_plan(dataset: Any, group_by: str, length: Any) -> bool:
    if not len(dataset):
        raise DataError("The training dataset is empty. Check its annotation file and filters.")
    if group_by == "length" and length is None:
        raise ConfigError(
            "group_by=length needs d2dist.sampler.length: a key of the dataset dicts, or a "
            "function of a dict."
        )
    if group_by == "shape" and not (isinstance(dataset, list) or describes_images(dataset[0])):
        logger.warning(f"This dataset has no sizes apart from its images, {_FALLBACK}")
        return False
    return group_by != "stock"


def _survey(dataset: Any, ranks: _Ranks, *, read_headers: bool) -> tuple[Any, Survey]:
    """The dataset in a form that workers do not copy, and its sizes, checked across ranks."""
    together = not ranks.alone and ranks.world_size > 1
    if isinstance(dataset, list) and not together:
        dataset = pack(dataset, read_headers=read_headers)

    @functools.cache
    def look() -> Survey:
        return dataset.survey if isinstance(dataset, Records) else sizes.survey(dataset)

    if together:
        views = on_all_ranks(lambda: str(look()))
        if odd := next((rank for rank, view in enumerate(views) if view != views[0]), None):
            raise DataError(
                f"Ranks see different datasets: rank 0 has {views[0]}, and rank {odd} has "
                f"{views[odd]}. They would repeat some samples and miss others. Build the list in "
                f"one order everywhere (sort os.listdir), or set d2dist.sampler.group_by=stock."
            )
    if isinstance(dataset, list):
        shared = load_once_per_node(lambda: dataset, read_headers=read_headers)
        return shared, shared.survey
    found = look()
    if read_headers and not found.sizes.all():
        found = replace(found, sizes=found.sizes.copy())
        sizes.fill_in_sizes(dataset, found.sizes)
    return dataset, found


def _by_shape(mapper: Any, load_sample: SeededMapper, padding: Padding, ranks: _Ranks) -> ByShape:
    find = find_predictor if ranks.alone else agreed_predictor
    with rng.preserved():
        predictor = find(mapper, load_sample.sizes, load_sample)
    padding = padding if predictor else Padding(1)
    return ByShape(load_sample.sizes, predictor or aspect_ratios, padding)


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
    for name in options.keys() - _DATALOADER_OPTIONS:
        raise ConfigError(
            f"build_train_loader has no argument {name!r}. Remove it from dataloader.train, or "
            f"keep that config's own loader."
        )
    # No batch is ever partial, and torch refuses options for workers when there are none.
    idle = {"drop_last"} | (set() if num_workers else {"prefetch_factor", "persistent_workers"})
    return {"num_workers": num_workers} | {k: v for k, v in options.items() if k not in idle}
