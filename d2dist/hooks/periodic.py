"""The exported hook that saves. Unlike detectron2's, it goes on every rank."""

from d2dist import d2compat
from d2dist.hooks.boundary import StepBoundary
from d2dist.hooks.saving import Saver


class PeriodicCheckpointer(Saver):
    """Saves in the background every `period` steps and `save_every_s` seconds, and at the end.

    It brings the step boundary with it, so that a checkpoint holds a step that all hooks have
    finished. `max_to_keep` holds across restarts. A save by the clock replaces the one before.
    """

    def before_train(self) -> None:
        super().before_train()
        self.checkpointer.begin_training()
        if not any(isinstance(hook, StepBoundary) for hook in d2compat.hooks_of(self.trainer)):
            self.trainer.register_hooks([StepBoundary()])
