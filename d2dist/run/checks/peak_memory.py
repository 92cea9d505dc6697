"""`doctor`'s peak memory: the run's largest pass, beside all else that a training holds."""

import gc

import torch

from d2dist.errors import ConfigError
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.typical import TypicalSteps
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Note
from d2dist.training import tuning
from d2dist.training.micro_batch_size import choose_for, sizes_of
from d2dist.training.stand_in import StandIn


def check(run: Run) -> Findings:
    if not any(each.is_cuda for each in run.model.parameters()):
        return
    torch.cuda.reset_peak_memory_stats()
    what = run_largest_pass(run)
    used, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
    used += bytes_of_absent_buckets(run)
    yield Note(f"{used / 2**30:.1f} of {total / 2**30:.1f} GiB at the peak, for {what}")


def bytes_of_absent_buckets(run: Run) -> int:
    """What DDP will take on several ranks, if `doctor` runs on one and so has no DDP."""
    if run.ddp_model is not run.model or run.model_settings.ddp.get("gradient_as_bucket_view"):
        return 0
    return sum(each.nbytes for each in run.model.parameters() if each.requires_grad)


def run_largest_pass(run: Run) -> str:
    """Run it while the gradients, the optimizer's state and the moving average exist."""
    trainer, loader, _ = run.trainer, run.train_loader, run.average
    trainer.prepare_model()
    sizes = _sizes_to_try(run, loader) if isinstance(loader, PlannedLoader) else [0]
    for size in sizes:
        gc.collect()  # a pass that did not fit has left its activations in a cycle
        if size:
            steps = TypicalSteps(loader, [size])
            batch, what = steps.load(steps.largest(size)), f"the largest pass, of {size} images"
        else:
            batch, what = trainer.next_batch(), "one batch"
        try:
            with StandIn(trainer) as stand_in:
                stand_in.run(batch, trainer.active_speedups)
        except torch.cuda.OutOfMemoryError:
            continue
        return (
            what if size == sizes[0] else f"{what}. Larger ones do not fit, so a trial will split"
        )
    raise ConfigError(
        "The largest pass does not fit on this GPU. Lower d2dist.step.micro_batch_size, or use "
        "more ranks."
    )


def _sizes_to_try(run: Run, loader: PlannedLoader) -> list[int]:
    """The size in use, and the smaller ones if a trial could go down to them."""
    step, sizes = run.settings.step, sizes_of(loader)
    is_open = choose_for(step.size, run.ddp_model, loader, on_gpu=True).is_open
    sizes = [each for each in sizes if each <= (loader.split.size or sizes[0])]
    return (
        sizes
        if is_open and tuning.is_wanted(step.trial, run.model, run.loop.max_iter)
        else sizes[:1]
    )
