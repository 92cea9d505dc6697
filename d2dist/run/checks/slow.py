"""The checks that only `doctor` runs, since they take long or use the run's parts up."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from d2dist import d2compat
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.errors import DataError, first_few
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.paths import problem_with_paths
from d2dist.loader.planned import PlannedLoader
from d2dist.run import config_hooks
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Note, Oddity, Refusal

_BATCHES = 3
_STEPS = 2


def ddp_keys(run: Run) -> None:
    run.require_known_ddp_keys()  # which a lone rank would ignore


def datasets(run: Run) -> Findings:
    for name in run.datasets("train"):
        with dataset_errors_explained():
            records = DatasetCatalog.get(name)
        if not (isinstance(records, list) and records):
            continue
        things = len(MetadataCatalog.get(name).get("thing_classes") or ())
        classes = f", {things} class{'es' * (things > 1)}" if things else ""
        yield Note(f"{name} has {len(records)} images{classes}")
        if problem := problem_with_paths(records):
            yield Oddity(f"{name}: {problem}")
        elif run.training_set.has_stocks_mapper:
            yield from _missing_files(name, records, run.settings.data.max_bad_samples)


def prepared_model(run: Run) -> None:
    run.trainer.prepare_model()


def train_batches(run: Run) -> Findings:
    with _open(loader := run.train_loader):
        count = _count_first(loader)
    if not count:
        raise DataError("It gives no batch. Check the dataset, and total_batch_size.")
    epoch = run.steps_per_epoch
    length = f", {epoch} steps an epoch, {run.loop.max_iter} in all" if epoch else ""
    yield Note(f"{count} batches mapped{length}")


def test_batches(run: Run) -> None:
    for test_set in run.evaluation.test_sets:
        on_all_ranks(partial(_count_first, test_set.load().loader()))
    if load := run.evaluation.load_for_the_loss:
        on_all_ranks(partial(_count_first, load()[0]))


def hooks(run: Run) -> None:
    run.users_hooks()


def writers(run: Run) -> None:
    config_hooks.check_writers(run.cfg, run.offered_to_hooks())


def steps(run: Run) -> Findings:
    trainer, loader = run.trainer, run.train_loader
    trainer.max_iter = run.loop.max_iter
    with _open(loader), EventStorage() as trainer.storage:
        d2compat.replace_batches(trainer, iter(loader))
        for trainer.iter in range(_STEPS):
            trainer.storage.iter = trainer.iter
            trainer.run_step()
    if comm.is_main_process():
        loss = trainer.storage.latest()["total_loss"][0]
        yield Note(f"{_STEPS} steps taken, the last with a loss of {loss:.4g}")


def _missing_files(name: str, records: list, limit: int) -> Findings:
    paths = [str(record.get("file_name")) for record in records]
    if missing := [path for path in paths if "://" not in path and not os.path.exists(path)]:
        text = f"Of {name}'s images, {first_few(missing, 5)} cannot be found."
        fix = f"Repair that, or set d2dist.data.max_bad_samples={len(missing)}."
        yield Refusal(f"{text} {fix}") if len(missing) > limit else Oddity(text)


def _open(loader: Any) -> contextlib.AbstractContextManager:
    return loader if isinstance(loader, PlannedLoader) else contextlib.nullcontext()


def _count_first(batches: Iterable) -> int:
    return len(list(itertools.islice(batches, _BATCHES)))
