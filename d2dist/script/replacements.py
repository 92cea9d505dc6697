"""The one list of detectron2's names that have d2dist's parts behind them in a script."""

import argparse
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from detectron2 import data as stock_data
from detectron2 import engine, evaluation
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils import comm
from fvcore.common.checkpoint import Checkpointer

import d2dist
from d2dist import compat, d2compat, signals
from d2dist.evaluation.evaluators import COCOEvaluator, LVISEvaluator
from d2dist.launcher.launch import launch
from d2dist.output_dir.filesystem import write_atomically
from d2dist.preemption.stopper import Stopper
from d2dist.script import data, loading, scoring, training
from d2dist.script.configs import own_flags
from d2dist.script.parts import Parts
from d2dist.script.program import Script
from d2dist.script.spelling import messages_through

_TIMEOUTS = {f"{name}_s": name for name in ("timeout", "startup_timeout", "eval_timeout")}

current: Parts | None = None  # while the replacements are installed
_for_good = contextlib.ExitStack()


def _replacements() -> list[tuple[Any, str, Callable]]:
    """An owner, its name, and the function that gets the parts, stock's and the arguments."""
    return [
        (engine, "launch", _launch),
        (d2dist, "launch", _launch),
        (engine, "default_argument_parser", _default_argument_parser),
        (argparse.ArgumentParser, "parse_args", _parse_args),
        (engine, "default_setup", _default_setup),
        (engine.DefaultTrainer, "__init__", _init_default_trainer),
        (engine.DefaultTrainer, "resume_or_load", loading.resume_or_load),
        (engine.TrainerBase, "train", training.train),
        (engine.TrainerBase, "before_train", training.before_train),
        (stock_data, "get_detection_dataset_dicts", data.get_dataset_dicts),
        (stock_data, "build_detection_train_loader", data.build_train_loader),
        (stock_data, "build_detection_test_loader", data.build_test_loader),
        (evaluation, "inference_on_dataset", scoring.inference_on_dataset),
        (Checkpointer, "__init__", loading.init),
        (Checkpointer, "tag_last_checkpoint", loading.tag_last_checkpoint),
        (DetectionCheckpointer, "load", loading.load),
    ]


@contextlib.contextmanager
def installed(parts: Parts) -> Iterator[Parts]:
    """Have the names lead to d2dist's parts, in the modules that have imported them too."""
    d2compat.silence_iopath()
    with contextlib.ExitStack() as undo:
        by_id: dict[int, Any] = {
            id(f.stocks): scoring.faster(parts, f) for f in (COCOEvaluator, LVISEvaluator)
        }
        for owner, name, function in _replacements():
            stocks = getattr(owner, name)
            by_id[id(stocks)] = replacement = _bound(function, parts, stocks)
            undo.enter_context(compat.patched(owner, **{name: replacement}))
        for module_name, module in sys.modules.copy().items():
            if not module_name.startswith("d2dist.") and type(module) is type(sys):
                own = {k: by_id[id(v)] for k, v in vars(module).copy().items() if id(v) in by_id}
                if own:
                    undo.enter_context(compat.patched(module, **own))
        undo.enter_context(compat.ddp_on_the_models_device())
        undo.enter_context(compat.before_optimizer_steps(lambda: training.leave_alone(parts)))
        undo.enter_context(d2compat.reading_configs_from(parts.script.code.config_texts))
        undo.enter_context(messages_through(parts.spelling))
        undo.enter_context(compat.patched(sys.modules[__name__], current=parts))
        yield parts


def install_for_good(script: Script) -> Parts:
    return _for_good.enter_context(installed(Parts(script)))


def _bound(function: Callable, parts: Parts, stocks: Callable) -> Callable:
    @functools.wraps(stocks)  # so that a config names it as it does under stock
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(parts, stocks, *args, **kwargs)

    return replacement


def _launch(parts: Parts, _: Callable, main_func: Callable, *others: Any, **options: Any) -> Any:
    names = "num_gpus_per_machine", "num_machines", "machine_rank", "dist_url", "args", "timeout"
    options |= dict(zip(names, others, strict=False))
    main = functools.partial(main_func, *options.pop("args", ()))
    if parts.is_only_scored:  # whose command has launched the ranks
        return main()
    for key, value in parts.script.keys().get("d2dist", {}).get("launch", {}).items():
        options |= {_TIMEOUTS[key]: timedelta(seconds=value)} if key in _TIMEOUTS else {key: value}
    # Under this name, a spawned rank does not import the script before it has the replacements.
    unimported = compat.patched(sys.modules["__main__"], __spec__=ModuleSpec("__main__", None))
    with signals.listen(), unimported:
        return launch(_Rank(parts, main), **options)


@dataclass
class _Rank:
    """A script's main function, which a stop signal may end until its training begins."""

    parts: Parts
    main: Callable

    def __call__(self) -> Any:
        parts, sys.modules["__main__"].__spec__ = self.parts, None
        with Stopper(parts.settings.preemption) as parts.stopper, parts.idle:
            parts.idle.enter_context(parts.stopper.at_any_moment())
            try:
                return self.main()
            except BaseException:
                parts.remove_early_files()
                raise

    def __reduce__(self) -> tuple:
        return _spawned, (self.parts.script, pickle.dumps(self.main))


def _spawned(script: Script, main: bytes) -> _Rank:
    parts = install_for_good(script)
    script.execute("__mp_main__")
    return _Rank(parts, pickle.loads(main))


def _default_argument_parser(parts: Parts, stocks: Callable, *args: Any, **kwargs: Any) -> Any:
    """A requeued script gets `--resume`."""
    (parser := stocks(*args, **kwargs)).set_defaults(resume=parts.script.has_saved)
    return parser


def _parse_args(
    parts: Parts, stocks: Callable, parser: Any, args: Any = None, namespace: Any = None
) -> Any:
    """`--resume` may follow the overrides, and works for a script that has no such flag."""
    if args is None and sys.argv[-1] == "--resume" and "--resume" in parser.format_usage():
        args = ["--resume", *sys.argv[1:-1]]
    elif args is None and "--resume" not in parser.format_usage():
        args = [word for word in sys.argv[1:] if word != "--resume"]
    return stocks(parser, args, namespace)


def _default_setup(parts: Parts, _: Callable, cfg: Any, args: Any) -> None:
    """It overwrites no config.yaml, which may be an earlier run's."""
    parts.note_config(cfg)
    parts.flags = own_flags(args, parts.script.argv)
    d2compat.default_setup(cfg, args, parts.script.code.config_texts)
    if not (
        comm.is_main_process() and parts.config and os.path.isdir(parts.config.output_dir or "")
    ):
        return
    for name, contents in parts.config.files.items():
        if not (path := Path(str(parts.config.output_dir), name).absolute()).exists():
            write_atomically(path, contents)
            parts.early_files.append(path)


def _init_default_trainer(parts: Parts, stocks: Callable, trainer: Any, cfg: Any) -> None:
    parts.note_config(cfg)
    stocks(trainer, cfg)
