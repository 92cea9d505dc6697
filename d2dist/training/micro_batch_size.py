"""Whether a trainer runs its steps in micro-batches, and of which size, before any trial."""

import math
from typing import Any

import numpy as np
from torch import nn

from d2dist import d2compat
from d2dist.batching.auto import Choice, choose_size
from d2dist.batching.cost import Padding
from d2dist.batching.grouping import serpentine
from d2dist.batching.micro_batches import require_workable, workable_sizes
from d2dist.errors import ConfigError, mark_too_large
from d2dist.loader.passes import MicroBatches, image_shapes
from d2dist.loader.planned import PlannedLoader
from d2dist.training.ddp import bare

_STOCK_MODULES = "detectron2.modeling.", "detectron2.layers.", "torch.nn.modules."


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
    if shapes := image_shapes(batch):
        batch = [batch[n] for n in serpentine(Padding().pad(np.array(shapes)), 32)]
    return MicroBatches([batch[n : n + size] for n in range(0, length, size)], 1 / (length // size))


def without_empty_means(losses: dict[str, Any], samples: Any, model: nn.Module) -> dict[str, Any]:
    """A micro-batch's losses, with 0 for the semantic one if none of its pixels has a label.

    detectron2's mean over no pixels is NaN, which a whole batch would seldom have met.
    """
    head = getattr(bare(model), "sem_seg_head", None) if "loss_sem_seg" in losses else None
    if (void := getattr(head, "ignore_value", None)) is None or not isinstance(samples, list):
        return losses
    labels = (each.get("sem_seg") if isinstance(each, dict) else None for each in samples)
    if all(
        each is not None and each.flatten()[0] == void and (each == void).all() for each in labels
    ):
        return losses | {"loss_sem_seg": losses["loss_sem_seg"].nan_to_num()}
    return losses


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
    if size is not None:
        return Choice(size, "as given")
    choice, sizes = _automatic_choice(model, loader, on_gpu), sizes_of(loader)
    fitting = [each for each in sizes if each < (loader.too_large or math.inf)]
    if not loader.too_large or not fitting or (choice.size or sizes[0]) in fitting:
        return choice
    if choice.size is None and (reason_not_to_split(model, loader) or reason_to_ask_first(model)):
        return choice
    return Choice(fitting[0], f"auto: a pass of {loader.too_large} has run out of memory")


def sizes_of(loader: PlannedLoader) -> list[int]:
    return workable_sizes(loader.sampling.batch_size, loader.sampling.ranks)


def explain_lack_of_memory(error: BaseException, inputs: Any, loader: Any) -> None:
    """Add the override of a smaller size to the error of a pass on `inputs`, and mark it."""
    if isinstance(loader, PlannedLoader):
        sizes = sizes_of(loader)
        images = loader.split.size or sizes[0]
    else:
        images = len(inputs) if isinstance(inputs, list) else 0
        sizes = workable_sizes(images, 1)
    if smaller := [each for each in sizes if each < images]:
        error.args = (
            f"Set d2dist.step.micro_batch_size={smaller[0]} to need less memory. {error}",
        )
    mark_too_large(error, images)


def _automatic_choice(model: nn.Module, loader: PlannedLoader, on_gpu: bool) -> Choice:
    batch_size, ranks = loader.sampling.batch_size, loader.sampling.ranks
    is_even, largest = batch_size % ranks == 0, sizes_of(loader)[0]
    if saved := _saved_choice(loader):
        return saved
    if is_even and loader.window_steps > 1:
        return Choice(None, "auto: the window already groups the steps")
    if batch_size == ranks:
        return Choice(None, "auto: there is nothing to split")
    if why := reason_not_to_split(model, loader):
        return Choice(None, f"auto: {why}")

    why = reason_to_ask_first(model)
    if not is_even and (why or on_gpu):
        return Choice(largest, "auto: the ranks do not divide the batch", is_open=not why)
    if on_gpu and not why:
        return Choice(None, "auto: only a trial can show that a split pays on a GPU", is_open=True)
    best = choose_size(loader.estimate, loader.oriented)
    if not why:
        return Choice(best.size, f"auto: {best.reason}", is_open=True)
    override = f"d2dist.step.micro_batch_size={best.size or sizes_of(loader)[1]}"
    gain = f": {best.reason}" if best.size else ""
    return Choice(None, f"auto: {why}. If that does no harm, {override} would split{gain}")


def _saved_choice(loader: PlannedLoader) -> Choice | None:
    """A resume keeps its size, unless other ranks cannot share its passes as well as another's."""
    batch_size, ranks, saved = loader.sampling.batch_size, loader.sampling.ranks, loader.saved_split
    if saved is None:
        return None
    if saved.size is None:
        is_kept = batch_size % ranks == 0 and (saved.ranks == ranks or saved.sliced)
    elif saved.ranks == ranks or batch_size % ranks:
        is_kept = saved.size in sizes_of(loader)
    else:
        is_kept = batch_size % (saved.size * ranks) == 0
    return Choice(saved.size, "as in the checkpoint") if is_kept else None


def describe(choice: Choice, loader: PlannedLoader) -> str:
    batch_size, ranks = loader.sampling.batch_size, loader.sampling.ranks
    size = choice.size or batch_size // ranks
    passes = -(-batch_size // (size * ranks))
    return (
        f"Each rank runs a step as {passes} {'pass' if passes == 1 else 'micro-batches'} of {size} "
        f"image{'s' * (size > 1)} ({choice.reason})."
    )


def reason_not_to_split(model: nn.Module, loader: PlannedLoader) -> str | None:
    """Why `auto` does not split, even if the ranks do not divide the batch."""
    if getattr(model, "static_graph", False) is True:
        return "DDP's static_graph would reduce the gradients after every pass"
    if loader.collate_fn is not None:
        return "a collate_fn may need the whole batch"
    if loader.order_matters:
        return "the sampler's order is kept, as aspect_ratio_grouping=False asks"
    for name, module in bare(model).named_modules():
        # The base of torch's three BatchNorms, of SyncBatchNorm and of detectron2's own.
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and (module.training or module.running_mean is None):
            return f"the model trains batch statistics, in {name}"
    return None


def reason_to_ask_first(model: nn.Module) -> str | None:
    """Why `auto` splits only if it must: a part that may compute something over a whole pass.

    detectron2's own heads take means over a pass, and a backbone treats each image alone.
    """
    model = getattr(bare(model), "_orig_mod", bare(model))  # what torch.compile has wrapped
    why = "is not detectron2's own, so splitting may change what it computes"
    if not d2compat.is_meta_architecture(model):
        return f"{type(model).__name__} {why}"
    for name, module in model.named_modules():
        is_stock = type(module).__module__.startswith(_STOCK_MODULES)
        if name.partition(".")[0] != "backbone" and (not is_stock or "forward" in vars(module)):
            return f"{name or 'its forward method'} {why}"
    return None
