"""Settles a trainer's micro-batch size and speed-ups: as given, as saved, by trial or by rule."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from d2dist import compat
from d2dist.batching.auto import Choice
from d2dist.batching.micro_batches import unless_whole
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.loader.planned import PlannedLoader
from d2dist.settings import StepSettings
from d2dist.speedups.registry import KINDS, Speedups
from d2dist.speedups.trial import Result
from d2dist.training import micro_batch_size
from d2dist.training.ddp import bare
from d2dist.training.micro_batch_size import sizes_of
from d2dist.training.trial_jobs import run_trial

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 500  # in a shorter run, even finding out how long a step takes would cost 1%


def settle(
    trainer: Any, step: StepSettings, saved: Sequence[str] | None, peek: Callable[[], Any]
) -> tuple[Speedups, Sequence[str] | None]:
    """Have a planned loader deal micro-batches. Every rank must call this.

    Args:
        saved: the speed-ups that a checkpoint holds.
        peek: gives an unplanned loader's next batch, without taking it.

    Returns:
        The speed-ups to use, and the names for a checkpoint, unless a rule alone chose them.
    """
    model, loader = bare(trainer.model), trainer.data_loader
    is_planned = isinstance(loader, PlannedLoader)
    choice = _size_by_rule(step.size, trainer.model, loader) if is_planned else Choice(None, "")
    chosen = saved if isinstance(step.speedups, str) else step.speedups
    steps_left = (
        getattr(trainer, "max_iter", 0) - trainer.iter if step.trial == "auto" else math.inf
    )

    if (choice.is_open or chosen is None) and is_wanted(step.trial, model, steps_left):
        untimed, candidates = starting_point(model, choice, loader, chosen)
        sizes = sizes_of(loader) if choice.is_open else [untimed.size]
        if len(sizes) > 1 or candidates:
            data = loader if is_planned else peek()
            result = run_trial(trainer, data, untimed, sizes, candidates, steps_left)
            if result.is_skipped:
                dropped = "".join(f" It drops {row.choice}: {row.verdict}." for row in result.rows)
                logger.info(f"This run is too short for a trial to pay.{dropped}")
            else:
                logger.info(describe(result, has_size=is_planned))
                chosen = result.speedups
            if result.size != untimed.size or (choice.is_open and not result.is_skipped):
                size = unless_whole(result.size, loader.sampling.batch_size, loader.sampling.ranks)
                choice = Choice(size, "auto: by the trial")

    if is_planned:
        loader.split_into(choice.size)
        logger.info(micro_batch_size.describe(choice, loader))
    by_rule = Speedups.suiting(model, KINDS).needing_no_trial()
    speedups = Speedups.suiting(model, by_rule if chosen is None else chosen)
    if idle := [name for name in chosen or () if name not in speedups]:
        logger.info(f"This model, on its device, has no use for {', '.join(idle)}.")
    if speedups:
        logger.info(f"Speed-ups: {', '.join(speedups)}.")
    return speedups, chosen


def may_run(setting: bool | str, on_gpu: bool) -> bool:
    """What `d2dist.step.trial` means on a kind of device."""
    if setting == "auto":  # timings vary, and with them the result
        return on_gpu and not torch.are_deterministic_algorithms_enabled()
    return bool(setting)


def is_wanted(setting: bool | str, model: torch.nn.Module, steps_left: float) -> bool:
    """What `d2dist.step.trial` means for this model and run."""
    # A compiled model would be compiled again for each choice, which takes minutes.
    would_pay = steps_left >= _FEWEST_STEPS and not any(map(compat.is_compiled, model.modules()))
    return may_run(setting, _is_on_gpu(model)) and (would_pay or setting is True)


def starting_point(
    model: torch.nn.Module, choice: Choice, loader: Any, chosen: Sequence[str] | None
) -> tuple[Result, list[str]]:
    """What a run would use with no trial, and the speed-ups that a trial has to try."""
    size = choice.size or (sizes_of(loader)[0] if isinstance(loader, PlannedLoader) else 1)
    if chosen is not None:
        return Result(size, tuple(chosen)), []
    # The main rank's list counts, since all ranks must run the same jobs.
    suiting = Speedups.suiting(model, KINDS)
    by_rule, candidates = on_main_rank(lambda: (suiting.needing_no_trial(), list(suiting)))
    return Result(size, tuple(by_rule)), candidates


def describe(result: Result, *, has_size: bool) -> str:
    """The table, and the overrides that give the same result with no trial."""
    rows = [(name, s and f"{1000 * s:,.0f} ms", verdict) for name, s, verdict in result.rows]
    overrides = [f"d2dist.step.micro_batch_size={result.size}"] * has_size
    overrides += [f"d2dist.step.speedups=[{','.join(result.speedups)}]"]
    return (
        f"The trial took {result.seconds:.1f} s.\n"
        f"{tabulate(rows, ['choice', 'passes of a step', 'verdict'])}\n"
        f"These overrides repeat its result: {' '.join(overrides)}"
    )


def _size_by_rule(size: int | None, model: torch.nn.Module, loader: PlannedLoader) -> Choice:
    micro_batch_size.require_runnable(size, model, loader)
    choose = partial(micro_batch_size.choose_for, size, model, loader, _is_on_gpu(model))
    # One rank chooses, since ranks with different sizes would repeat and miss samples.
    return choose() if loader.alone else on_main_rank(choose)


def _is_on_gpu(model: torch.nn.Module) -> bool:
    return any(each.device.type != "cpu" for each in model.parameters())
