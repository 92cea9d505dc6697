"""Has a script's trainer run d2dist's step, where its own is detectron2's."""

from collections.abc import Callable
from typing import Any

from detectron2.engine import AMPTrainer, DefaultTrainer, SimpleTrainer, TrainerBase

from d2dist import d2compat
from d2dist.errors import ConfigError
from d2dist.script.mixing import mix_in
from d2dist.script.parts import Parts
from d2dist.settings import StepSettings
from d2dist.training.trainer import Trainer

_STOCKS = SimpleTrainer, AMPTrainer
_UNREAD_OPTIONS = "zero_grad_before_forward", "async_write_metrics", "log_grad_scaler"
_TRAINERS_OWN = {name for name in vars(Trainer) if not name.startswith("__")}
_TRAINERS_OWN -= {*dir(AMPTrainer), "precision"}


def replace_step(parts: Parts, trainer: Any) -> str | None:
    """Returns a sentence for the log, unless the script is sure to get d2dist's step."""
    stepper, settings = d2compat.stepper_of(trainer), parts.settings.step
    if not isinstance(stepper, Trainer):
        if why := _reason_to_keep(stepper):
            _require_no_size(settings, why)
            return f"It gets no micro-batches and no speed-ups, since {why}."
        _make_a_trainer(parts, stepper, getattr(trainer, "trainer_class", None))
    stepper.max_iter = trainer.max_iter  # which decides whether a trial pays
    if stepper is trainer or _function_of(trainer.run_step) is DefaultTrainer.run_step:
        return None

    def run_step(own: Callable[[], None]) -> None:
        own()
        if stepper.step_losses is None:
            _require_no_size(settings, f"{name} does not call detectron2's")

    name = f"{type(trainer).__name__}.run_step"
    parts.undo.enter_context(d2compat.wrapping(trainer, "run_step", run_step))
    return f"It gets micro-batches and the speed-ups only if {name} calls detectron2's."


def _function_of(method: Any) -> Any:
    return getattr(method, "__func__", None)


def _require_no_size(settings: StepSettings, why: str) -> None:
    if settings.size:
        raise ConfigError(f"d2dist.step.micro_batch_size cannot work, since {why}. Leave it out.")


def _reason_to_keep(stepper: Any) -> str | None:
    name = type(stepper).__name__
    if _function_of(stepper.run_step) not in [kind.run_step for kind in _STOCKS]:
        return f"{name} has a run_step of its own"
    if options := [option for option in _UNREAD_OPTIONS if getattr(stepper, option, False)]:
        return f"{name} has {options[0]} set"
    if taken := sorted(_TRAINERS_OWN & {*dir(stepper)}):
        return f"{name} has an attribute {taken[0]}, as d2dist's trainer does"
    return None


def _make_a_trainer(parts: Parts, stepper: Any, chosen: Any) -> None:
    """A `DefaultTrainer` may have `chosen` a subclass, whose `__init__` then has the last word."""
    kind = chosen if isinstance(chosen, type) and issubclass(chosen, Trainer) else Trainer
    kept, model = dict(vars(stepper)), stepper.model
    is_amp = _function_of(stepper.run_step) is AMPTrainer.run_step
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    options = {name: value for name, value in vars(parts.settings.step).items() if value != "auto"}
    options["amp"] = is_amp and (on_gpu or not parts.is_unchanged)
    if not (is_amp and on_gpu):
        kept.pop("grad_scaler", None)
    if kind is not Trainer:
        kept = {name: kept[name] for name in vars(TrainerBase())}
        vars(stepper).pop("precision", None)
    bases = [kind] if type(stepper) in _STOCKS else [kind, type(stepper)]
    # The script may have put layers into eval mode since it built the trainer.
    with d2compat.wrapping(model, "train", lambda *_: model):
        mix_in(stepper, kind, bases, model, stepper.data_loader, stepper.optimizer, **options)
    vars(stepper).update(kept)
