"""Has a script's trainer run d2dist's step, where its own is detectron2's."""

from typing import Any

from detectron2.engine import AMPTrainer, SimpleTrainer

from d2dist import d2compat
from d2dist.script.mixing import mix_in
from d2dist.settings import StepSettings
from d2dist.training.trainer import Trainer

_STOCKS = SimpleTrainer, AMPTrainer
_UNREAD_OPTIONS = "zero_grad_before_forward", "async_write_metrics", "log_grad_scaler"
_TRAINERS_OWN = {*vars(Trainer)} - {*dir(AMPTrainer), "precision", "__annotations__"}


def reason_to_keep_the_step(trainer: Any) -> str | None:
    stepper = d2compat.stepper_of(trainer)
    if isinstance(stepper, Trainer):
        return None
    name = type(stepper).__name__
    if getattr(stepper.run_step, "__func__", None) not in [kind.run_step for kind in _STOCKS]:
        return f"{name} has a run_step of its own"
    if options := [option for option in _UNREAD_OPTIONS if getattr(stepper, option, False)]:
        return f"{name} has {options[0]} set"
    if taken := sorted(name for name in _TRAINERS_OWN & {*dir(stepper)} if name[:2] != "__"):
        return f"{name} has an attribute {taken[0]}, as d2dist's trainer does"
    return None


def replace_step(trainer: Any, settings: StepSettings) -> None:
    """Make its stepper a `Trainer`, or a `DefaultTrainer`'s `trainer_class`."""
    stepper, kind = d2compat.stepper_of(trainer), getattr(trainer, "trainer_class", None)
    if isinstance(stepper, Trainer):
        return
    kind = kind if isinstance(kind, type) and issubclass(kind, Trainer) else Trainer
    kept, model = dict(vars(stepper)), stepper.model
    is_amp = stepper.run_step.__func__ is AMPTrainer.run_step
    options = {name: value for name, value in vars(settings).items() if value != "auto"}
    options["amp"] = is_amp and any(parameter.is_cuda for parameter in model.parameters())
    if not options["amp"]:
        kept.pop("grad_scaler", None)
    bases = [kind] if type(stepper) in _STOCKS else [kind, type(stepper)]
    # The script may have put layers into eval mode since it built the trainer.
    with d2compat.wrapping(model, "train", lambda *_: model):
        mix_in(stepper, kind, bases, model, stepper.data_loader, stepper.optimizer, **options)
    vars(stepper).update(kept)
