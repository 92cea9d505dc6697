"""Every private name of detectron2 that d2dist uses, and every difference between its versions.

0.6 and the main branch both call themselves 0.6, so this detects features.
tests/test_d2compat.py fails when upstream changes any of them.
"""

import contextlib
import functools
import inspect
import io
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

from d2dist.compat import patched
from d2dist.user_code import show_in_tracebacks

hooks_of = attrgetter("_hooks")  # of any trainer
batches_of = attrgetter("_data_loader_iter")  # of a SimpleTrainer
writers_of = attrgetter("_writers")  # of a PeriodicWriter
evaluation_of = attrgetter("_func")  # of an EvalHook
period_of = attrgetter("_period")  # of either

_drawn_seeds: set[int] = set()

# Importing detectron2.data or .engine takes a second, which `launch` should not pay. So the
# functions below import what they need.


def groups_in_comm(local_group: Any, cpu_group: Callable[[], Any]) -> AbstractContextManager:
    """Have `comm` use these groups. Its own gloo group would be made late, with no timeout."""
    return patched(comm, _LOCAL_PROCESS_GROUP=local_group, _get_global_gloo_group=cpu_group)


def stepper_of(trainer: Any) -> Any:
    """The trainer that runs the steps, which a `DefaultTrainer` holds."""
    return getattr(trainer, "_trainer", trainer)


def take_over_loop(trainer: Any, hook: Any) -> list:
    """End the trainer's loop over its hooks, which has reached `hook`. Returns those it had left.

    Replacing the trainer's method would bypass a subclass's override, and taking the hooks out
    would drop them from its `state_dict`. So the list that it loops over is swapped and emptied.
    """
    looped = trainer._hooks
    trainer._hooks = looped.copy()
    rest = looped[looped.index(hook) + 1 :]
    looped.clear()
    return rest


def acts_in(hook: Any, method: str) -> bool:
    """Whether `hook` does anything in `method`, such as "before_step"."""
    from detectron2.engine import CallbackHook, HookBase

    if type(hook) is CallbackHook:
        return getattr(hook, f"_{method}", None) is not None
    return getattr(getattr(hook, method), "__func__", None) is not getattr(HookBase, method)


def evaluates_at_the_end(eval_hook: Any) -> bool:
    return getattr(eval_hook, "_eval_after_train", True)  # 0.6 has no such option


def file_of(json_writer: Any) -> Path:
    return Path(str(getattr(json_writer._file_handle, "name", "")))


def metric_of(hook: Any) -> str | None:
    """The metric by which `hook` chooses its file, if it is a `BestCheckpointer`."""
    from detectron2.engine import BestCheckpointer

    return getattr(hook, "_val_metric", None) if isinstance(hook, BestCheckpointer) else None


def best_file_of(hook: Any) -> tuple[Path, str]:
    """A `BestCheckpointer`'s file, and its mode."""
    path = Path(hook._checkpointer.save_dir, f"{hook._file_prefix}.pth")
    return path, "max" if hook._compare(1, 0) else "min"


def wrap_batches_of(precise_bn: Any, wrap: Callable[[Any], Iterator]) -> Iterator | None:
    """A `PreciseBN`'s iterator, which `wrap(its loader)` makes once. None if the hook is off."""
    if hasattr(precise_bn, "_data_loader") and precise_bn._data_iter is None:
        precise_bn._data_iter = wrap(precise_bn._data_loader)
    return getattr(precise_bn, "_data_iter", None)


def purge_tensorboard(writer: Any, step: int) -> None:
    """Have TensorBoard drop what earlier attempts wrote from `step` on, as `purge_step` does."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    restart = Event(step=step, session_log=SessionLog(status=SessionLog.START))
    for _ in range(2):  # its reader takes the first START that it sees for the run's own start
        writer._writer._get_file_writer().add_event(restart)


def batches_in_use(trainer: Any) -> Iterator | None:
    """A trainer's iterator, if it has one. The main branch's property would make one."""
    own = vars(stepper_of(trainer))
    return own.get("_data_loader_iter_obj", own.get("_data_loader_iter"))


def replace_batches(trainer: Any, batches: Iterator) -> None:
    is_lazy = hasattr(trainer, "_data_loader_iter_obj")
    setattr(trainer, "_data_loader_iter_obj" if is_lazy else "_data_loader_iter", batches)


@contextlib.contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable) -> Iterator[None]:
    """Have one object's method call `wrapper(that method, ...)`."""
    own = vars(owner).get(name)
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def correcting_data_time(stepper: Any, correct: Callable[[float], float]) -> AbstractContextManager:
    """Have the trainer log `correct(the seconds that it measured)` as its wait for each batch."""

    def write(method: Callable, loss_dict: Any, data_time: float, *args: Any, **kwargs: Any) -> Any:
        return method(loss_dict, correct(data_time), *args, **kwargs)

    return logging_through(stepper, write)


def logs_as_stock_does(trainer: Any, own_class: type) -> bool:
    """Whether all the code from a step's backward pass to its hooks is stock's or `own_class`'s.

    Other code may log in another way, or read the losses from the storage.
    """
    from detectron2.engine import SimpleTrainer, defaults

    stepper = stepper_of(trainer)
    methods = [trainer.run_step, trainer.after_step, stepper.run_step, stepper.update]
    methods += [stepper._write_metrics, SimpleTrainer.write_metrics]
    modules = {getattr(each, "__globals__", {}).get("__name__") for each in methods}
    is_stock = modules <= {defaults.__name__, SimpleTrainer.__module__, own_class.__module__}
    return is_stock and getattr(stepper, "gather_metric_period", 1) == 1


def logging_through(stepper: Any, log: Callable) -> AbstractContextManager:
    """Have the trainer log by `log(its own method, the losses, the wait for data, ...)`."""
    return wrapping(stepper, "_write_metrics", log)


def log_own_data_time(stepper: Any, seconds: float) -> None:
    if hasattr(stepper, "gather_metric_period"):  # the main branch logs it on every rank
        get_event_storage().put_scalar("rank_data_time", seconds)


def default_setup(cfg: Any, args: Any, config_texts: dict[str, str]) -> None:
    """Call detectron2's, but save no config.yaml, which might overwrite an earlier run's."""
    from detectron2.engine import defaults

    def is_true(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Full config saved")

    logger, not_saving = logging.getLogger("detectron2"), SimpleNamespace(save=lambda *_: None)
    with (
        patched(
            defaults, LazyConfig=not_saving, PathManager=_KeptTexts(config_texts, writes=False)
        ),
        patched(logger, filters=[*logger.filters, is_true]),
    ):
        inspect.unwrap(defaults.default_setup)(cfg, args)  # past a script's replacement


def config_files(cfg: Any) -> dict[str, bytes]:
    """config.yaml, and the pickle that goes beside it if YAML cannot hold the config."""
    from detectron2.config import CfgNode, LazyConfig

    if isinstance(cfg, CfgNode):
        return {"config.yaml": cfg.dump().encode()}

    def without_the_folder(record: logging.LogRecord) -> bool:
        record.msg = str(record.msg).replace(f"{folder}/", "")
        return True

    logger = logging.getLogger("detectron2.config.lazy")
    with tempfile.TemporaryDirectory() as folder, patched(logger, filters=[without_the_folder]):
        LazyConfig.save(cfg, f"{folder}/config.yaml")
        return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


@contextlib.contextmanager
def reading_configs_from(texts: dict[str, str]) -> Iterator[None]:
    """Have configs read their files from `texts`, by absolute path, and add those it lacks."""
    from detectron2.config import config, lazy

    with (
        patched(lazy, PathManager=_KeptTexts(texts)),
        patched(config, PathManager=lazy.PathManager),
    ):
        yield


class _KeptTexts:
    """detectron2's `PathManager`, which reads each text file only once."""

    def __init__(self, texts: dict[str, str], writes: bool = True) -> None:
        from detectron2.utils.file_io import PathManager

        self._texts, self._real, self._writes = texts, PathManager, writes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def isfile(self, path: str) -> bool:
        return self._key(path) in self._texts or self._real.isfile(path)

    def open(self, path: str, mode: str = "r") -> Any:
        if mode != "r":
            return self._real.open(path, mode) if self._writes else io.StringIO()
        if self._key(path) not in self._texts:
            with self._real.open(path) as file:
                self._texts[self._key(path)] = file.read()
        show_in_tracebacks(path, text := self._texts[self._key(path)])
        return io.StringIO(text)

    @staticmethod
    def _key(path: str) -> str:
        return path if "://" in path else os.path.abspath(path)


def is_defined_in_a_config(function: Any) -> bool:
    from detectron2.config import lazy

    return str(function.__globals__.get("__package__")).startswith(lazy._CFG_PACKAGE_NAME)


@contextlib.contextmanager
def noting_variables() -> Iterator[set[str]]:
    """Collect the names of the environment's variables that omegaconf reads in this block."""
    from omegaconf.basecontainer import BaseContainer

    resolvers, names = BaseContainer._resolvers, set()

    def noting(resolve: Callable, *arguments: Any) -> Any:
        names.update({str(arguments[3][0])} & os.environ.keys())  # an unset one has a default
        return resolve(*arguments)

    own = {k: functools.partial(noting, resolvers[k]) for k in ("oc.env", "env") if k in resolvers}
    with patched(BaseContainer, _resolvers=resolvers | own):
        yield names


@contextlib.contextmanager
def noting_drawn_seeds() -> Iterator[None]:
    """Note the seeds that samplers draw, since a sampler does not show whether it was given one.

    A seed that follows from the one that `default_setup` was given counts as given.
    """
    draw, is_seeded = comm.shared_random_seed, False

    def shared_random_seed() -> int:
        seed = draw()
        if not is_seeded:
            _drawn_seeds.add(int(seed))
        return seed

    with contextlib.ExitStack() as undo:
        undo.enter_context(patched(comm, shared_random_seed=shared_random_seed))
        if defaults := sys.modules.get("detectron2.engine.defaults"):
            seed_all = defaults.seed_all_rng

            def seed_all_rng(seed: int | None = None) -> None:
                nonlocal is_seeded
                is_seeded = seed is not None
                seed_all(seed)

            undo.enter_context(patched(defaults, seed_all_rng=seed_all_rng))
        undo.callback(_drawn_seeds.clear)
        yield


def drawn_seeds_of(sampler: Any) -> dict[str, int]:
    """The attributes in which a sampler holds seeds that nobody chose."""
    own = getattr(sampler, "__dict__", {})
    return {name: seed for name, seed in own.items() if type(seed) is int and seed in _drawn_seeds}


def reseed_sampler(sampler: Any, seeds: dict[str, int]) -> None:
    """Give `sampler` the seeds that `drawn_seeds_of` found in an earlier attempt."""
    vars(sampler).update(seeds)
    if "_seed_subset" in seeds and hasattr(sampler, "_indexes_subset"):
        generator = torch.Generator().manual_seed(sampler._seed_subset)
        shuffled = torch.randperm(sampler._size, generator=generator)
        sampler._indexes_subset = shuffled[: sampler._size_subset]


def stock_sampler_arguments(sampler: Any) -> dict[str, Any] | None:
    """`EpochOrder`'s arguments for one of detectron2's samplers, or None for any other.

    A subclass counts as another: it may draw differently.
    """
    from detectron2.data import samplers

    kind = type(sampler)
    if kind is samplers.TrainingSampler:
        own = {"size": sampler._size}
    elif kind is samplers.RandomSubsetTrainingSampler:
        own = {"size": sampler._size, "subset": sampler._indexes_subset.numpy()}
    elif kind is samplers.RepeatFactorTrainingSampler:
        factors = (sampler._int_part + sampler._frac_part).numpy()
        own = {"size": len(factors), "repeat_factors": factors}
    else:
        return None
    # The main branch hands its samplers yacs's SEED as it is, even when that is -1.
    return {**own, "shuffle": sampler._shuffle, "seed": sampler._seed % 2**63}


def draws_in_a_pass(sampler: Any) -> float | None:
    """All ranks' draws in one pass of a sampler of detectron2's or a subclass, or else None."""
    from detectron2.data import samplers

    if isinstance(sampler, samplers.RepeatFactorTrainingSampler) and hasattr(sampler, "_int_part"):
        return float((sampler._int_part + sampler._frac_part).double().sum())
    if isinstance(sampler, samplers.TrainingSampler):
        return getattr(sampler, "_size_subset", getattr(sampler, "_size", None))
    return None


def is_meta_architecture(model: Any) -> bool:
    """Whether `model`'s class is one of detectron2's own detectors, and no subclass of one."""
    return type(model).__module__.startswith("detectron2.modeling.meta_arch.")


def indices_dealt_at_once(worker_dataset: Any) -> int | None:
    """How many consecutive indices the stock loader deals to a worker, if it deals them at all.

    0.6 deals one at a time, and the main branch a batch at a time.
    """
    if not getattr(worker_dataset, "shard_sampler", False):
        return None
    return getattr(worker_dataset, "shard_chunk_size", 1)


def source_of_mapped_stream(dataset: Any) -> str | None:
    """The attribute that holds the stream, if `dataset` is what `MapDataset` makes of one."""
    from detectron2.data import common

    return "_dataset" if type(dataset) is common._MapIterableDataset else None


def stock_loader_options(options: dict[str, Any]) -> dict[str, Any]:
    """The `options` that the stock builder takes. 0.6 has no `pin_memory`, for one."""
    from detectron2.data import build_detection_train_loader

    accepted = inspect.signature(build_detection_train_loader).parameters
    if any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        return options
    return {name: value for name, value in options.items() if name in accepted}


def train_keys_of_default_setup() -> set[str]:
    """The `train.*` keys that `default_setup` reads."""
    from detectron2.engine import defaults

    newer = {"float32_precision"} if hasattr(defaults, "_set_float32_precision") else set()
    return {"output_dir", "seed", "cudnn_benchmark"} | newer


def load_anew(checkpointer: Any, path: str, **options: Any) -> dict[str, Any]:
    """`checkpointer.load`, which on the main branch would refuse after a load that has raised."""
    checkpointer._parsed_url_during_load = None
    return checkpointer.load(path, **options)


def unpickling_with(load: Callable) -> AbstractContextManager:
    """Have detectron2's checkpointer read a .pkl file with `load`."""
    from detectron2.checkpoint import detection_checkpoint

    return patched(detection_checkpoint, pickle=SimpleNamespace(load=load))


def reading_files_through(checkpointer: Any, read: Callable) -> AbstractContextManager:
    """Have `checkpointer` get a file's contents from `read(its own method, the path)`."""
    return wrapping(checkpointer, "_load_file", read)


def loads_as_stock_does(checkpointer: Any) -> bool:
    from detectron2.checkpoint import DetectionCheckpointer

    names = "load", "_load_file", "_load_model"
    return all(getattr(type(checkpointer), n) is getattr(DetectionCheckpointer, n) for n in names)


@contextlib.contextmanager
def loading_weights_through(checkpointer: Any, read: Callable) -> Iterator[SimpleNamespace]:
    """As `reading_files_through`. Yields the keys that do not fit, once the file is loaded."""
    keys = SimpleNamespace(missing=[], misshapen=[], unused=[])

    def note(log: Callable, found: Any) -> None:
        keys.missing, keys.unused = list(found.missing_keys), list(found.unexpected_keys)
        keys.misshapen = [key for key, *_ in found.incorrect_shapes]
        log(found)

    with (
        reading_files_through(checkpointer, read),
        wrapping(checkpointer, "_log_incompatible_keys", note),
    ):
        yield keys


def maps_as_stock_does(mapper: Any) -> bool:
    """Whether `mapper` is a `DatasetMapper` that reads a record with detectron2's own code."""
    from detectron2.data import DatasetMapper

    return isinstance(mapper, DatasetMapper) and all(
        getattr(type(mapper), name, None) is getattr(DatasetMapper, name, None)
        for name in ("__call__", "_transform_annotations")
    )


def before_converting_images(check: Callable[[Any, str | None], None]) -> None:
    """Have `read_image` call `check(Pillow's image, the format)` from now on."""
    from detectron2.data import detection_utils

    convert = inspect.unwrap(detection_utils.convert_PIL_to_numpy)

    @functools.wraps(convert)
    def checked(image: Any, format: str | None) -> Any:
        check(image, format)
        return convert(image, format)

    detection_utils.convert_PIL_to_numpy = checked


@contextlib.contextmanager
def old_numpy_names(*aliases: type) -> Iterator[None]:
    """Give NumPy the aliases that 1.24 removed, such as `np.str`, which 0.6 and lvis use."""
    with contextlib.ExitStack() as undo:
        for alias in aliases:
            if alias.__name__ not in vars(np):
                setattr(np, alias.__name__, alias)
                undo.callback(delattr, np, alias.__name__)
        yield


def set_predictions(evaluator: Any, predictions: list[dict[str, Any]]) -> None:
    """Give stock's COCO or LVIS evaluator what its `process` would have collected."""
    evaluator._predictions = predictions


def evaluators_in(evaluator: Any) -> list:
    """Those that a `DatasetEvaluators` holds, at any depth, or else `evaluator` itself."""
    from detectron2.evaluation import DatasetEvaluators

    if type(evaluator) is not DatasetEvaluators:
        return [evaluator]
    return [each for inner in evaluator._evaluators for each in evaluators_in(inner)]


def panoptic_labels_of(evaluator: Any) -> list[str]:
    """The paths that a `COCOPanopticEvaluator` reads only once it has all its predictions."""
    return [evaluator._metadata.panoptic_json, evaluator._metadata.panoptic_root]


def registering_datasets_again() -> AbstractContextManager:
    """Let a second config register a name that the first has, as two runs of one config do."""
    from detectron2.data import DatasetCatalog, MetadataCatalog

    register, earlier = type(DatasetCatalog).register, set(DatasetCatalog)

    def again(catalog: Any, name: str, load: Callable) -> None:
        if name in earlier:
            earlier.remove(name)
            catalog.remove(name)
            MetadataCatalog.pop(name, None)
        register(catalog, name, load)

    return patched(type(DatasetCatalog), register=again)


def opening_log_files_with(open_log: Callable[[str], Any]) -> AbstractContextManager:
    """Have `setup_logger` open its files with `open_log`, unless they are URLs."""
    from detectron2.utils import logger

    usual, own = logger._cached_log_stream, functools.cache(open_log)
    return patched(logger, _cached_log_stream=lambda path: (usual if "://" in path else own)(path))


def square_size(backbone: Any) -> int:
    """The square that a backbone has every batch padded to. 0.6 has no such thing."""
    return getattr(backbone, "padding_constraints", {}).get("square_size", 0)


def end_backward(trainer: Any, losses: dict[str, Any], data_time: float) -> None:
    """Call the hooks' `after_backward`, which 0.6 lacks, and log all ranks' mean losses."""
    if hasattr(trainer, "after_backward"):
        trainer.after_backward()
    trainer._write_metrics(losses, data_time)


def silence_iopath() -> None:
    """Turn off iopath's telemetry, from which some of its releases print a harmless traceback."""
    from detectron2.utils.file_io import PathManager

    if hasattr(PathManager, "set_logging"):
        PathManager.set_logging(False)
