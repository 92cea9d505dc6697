"""Decides whether a trainer runs its steps in micro-batches, and of which size."""

import logging
from functools import partial
from typing import Any

from torch import nn

from d2dist.batching.auto import FEWEST_PIXELS_ON_A_GPU, Choice, choose_size
from d2dist.batching.cost import Padding
from d2dist.batching.grouping import ByShape, serpentine
from d2dist.batching.micro_batches import require_workable, workable_sizes
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError
from d2dist.loader.passes import MicroBatches, image_shapes
from d2dist.loader.planned import PlannedLoader

logger = logging.getLogger(__name__)

_NOTICEABLE = 0.02  # a difference in useful share that is above the estimate's noise


def settle(size: int | None, model: nn.Module, loader: PlannedLoader) -> None:
    """Choose the size unless it is given, and have `loader` deal micro-batches of it."""
    require_runnable(size, model, loader)
    on_gpu = any(each.device.type != "cpu" for each in model.parameters())
    choose = partial(choose_for, size, model, loader, on_gpu)
    # One rank chooses, since ranks with different sizes would repeat and miss samples.
    choice = choose() if loader.alone else on_main_rank(choose)
    loader.split_into(choice.size)
    logger.info(describe(choice, loader))


def cut(batch: Any, size: int, length: int) -> MicroBatches:
    """An unplanned loader's `batch` in micro-batches. All of its batches must have `length`."""
    if not isinstance(batch, list):
        raise ConfigError(
            f"micro_batch_size={size} needs batches that are lists of samples, but this loader "
            f"gives a {type(batch).__name__}. Remove the size, or use d2dist's loader."
        )
    if len(batch) != length:
        raise ConfigError(
            f"micro_batch_size={size} needs batches of one length, but this loader gave {length} "
            f"samples and {len(batch)}. Remove the size."
        )
    require_workable(size, length, 1)
    if (shapes := image_shapes(batch)) is not None:
        batch = [batch[n] for n in serpentine(Padding().pad(shapes), 32)]
    return MicroBatches([batch[n : n + size] for n in range(0, length, size)], 1 / (length // size))


def require_runnable(size: int | None, model: nn.Module, loader: PlannedLoader) -> None:
    """Refuse a size that cannot work, or `auto` where it must split and should not."""
    batch_size, ranks = loader.sampling.batch_size, loader.sampling.ranks
    require_workable(size, batch_size, ranks)
    if size is None and batch_size % ranks and (why := reason_not_to_split(model, loader)):
        raise ConfigError(
            f"total_batch_size={batch_size} is not divisible by the {ranks} ranks, and auto does "
            f"not split this run, since {why}. Set it to a multiple such as "
            f"{batch_size + -batch_size % ranks}, or set d2dist.step.micro_batch_size to one of "
            f"{', '.join(map(str, workable_sizes(batch_size, ranks)))}."
        )


def choose_for(size: int | None, model: nn.Module, loader: PlannedLoader, on_gpu: bool) -> Choice:
    """`size` if it is given, and otherwise what `auto` makes of this model and loader."""
    batch_size, ranks = loader.sampling.batch_size, loader.sampling.ranks
    if size is not None:
        if size * ranks == batch_size and loader.window_steps == 1 and not loader.saved_split:
            _warn_if_behind_stock(size, loader)
        return Choice(size, "as given")
    is_even = batch_size % ranks == 0
    saved = loader.saved_split
    if saved and saved.size and saved.ranks == ranks:
        return Choice(saved.size, "as in the checkpoint")
    if saved and not saved.size and is_even and (saved.ranks == ranks or saved.sliced):
        return Choice(None, "as in the checkpoint")
    if is_even and loader.window_steps > 1:
        return Choice(None, "auto: the window already groups the steps")
    if batch_size == ranks:
        return Choice(None, "auto: there is nothing to split")

    estimate = loader.estimate(loader.oriented)
    why = reason_not_to_split(model, loader)
    if on_gpu and not loader.knows_shapes and is_even:
        why = why or "a pass's pixels are not known, and a small one is slow on a GPU"
    if why:
        choice = Choice(None, why)
    elif not on_gpu:
        choice = choose_size(estimate, 1)
    else:
        pixels = estimate.pixels_an_image() if loader.knows_shapes else 0
        choice = choose_size(estimate, FEWEST_PIXELS_ON_A_GPU / max(1, pixels))
    if choice.size is None and not loader.oriented:
        _warn_if_behind_stock(None, loader)
    return Choice(choice.size, f"auto: {choice.reason}")


def describe(choice: Choice, loader: PlannedLoader) -> str:
    batch_size, ranks = loader.sampling.batch_size, loader.sampling.ranks
    size = choice.size or batch_size // ranks
    passes = -(-batch_size // (size * ranks))
    return (
        f"Each rank runs a step as {passes} {'pass' if passes == 1 else 'micro-batches'} of {size} "
        f"image{'s' * (size > 1)} ({choice.reason})."
    )


def reason_not_to_split(model: nn.Module, loader: PlannedLoader) -> str | None:
    if getattr(model, "static_graph", False) is True:
        return "DDP's static_graph would reduce the gradients after every pass"
    if loader.collate_fn is not None:
        return "a collate_fn may need the whole batch"
    if loader.order_matters:
        return "the sampler's order is kept, as aspect_ratio_grouping=False asks"
    for name, module in getattr(model, "module", model).named_modules():
        # The base of torch's three BatchNorms, of SyncBatchNorm and of detectron2's own.
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and (module.training or module.running_mean is None):
            return f"the model trains batch statistics, in {name}"
    return None


def _warn_if_behind_stock(size: int | None, loader: PlannedLoader) -> None:
    """Warn if one pass a rank, not grouped by orientation, pads more than stock's steps do."""
    if loader.stock_orients and loader.knows_shapes and isinstance(loader.grouping, ByShape):
        estimate = loader.estimate(oriented=0)
        ours, stock = estimate.share(size), estimate.stock_share(loader.grouping)
        if ours < stock - _NOTICEABLE:
            logger.warning(
                f"Unsplit, these steps have a useful share of {ours:.2f}, and stock's have "
                f"{stock:.2f}. `d2dist plan --measure` shows whether a smaller "
                f"d2dist.step.micro_batch_size, or d2dist.sampler.group_by=stock, is faster."
            )
