"""Sorts a trainer's hooks into the groups that the step boundary runs."""

import logging
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from detectron2.engine import HookBase, hooks

from d2dist import d2compat
from d2dist.checkpoint.progress import Phase
from d2dist.hooks.best import BestCheckpoint
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.preemption import Preemption
from d2dist.hooks.saving import Saver
from d2dist.hooks.useful_share import UsefulShare

logger = logging.getLogger(__name__)

# These finish the step itself. Any other hook joins them with `before_evaluation = True`.
_BEFORE_EVALUATION = hooks.LRScheduler, hooks.PreciseBN, hooks.TorchProfiler
_GROUP_OF = {
    hooks.IterationTimer: "timers",
    UsefulShare: "shares",
    EvalHook: "evaluations",
    BestCheckpoint: "best",
    hooks.PeriodicWriter: "writers",
    Saver: "savers",
    Preemption: "preemptions",
}


@dataclass
class HookGroups:
    """The groups in the order in which they run. Each keeps the order of registration."""

    before_evaluation: list[HookBase] = field(default_factory=list)
    timers: list[HookBase] = field(default_factory=list)
    shares: list[UsefulShare] = field(default_factory=list)
    evaluations: list[EvalHook] = field(default_factory=list)
    best: list[BestCheckpoint] = field(default_factory=list)
    users: list[HookBase] = field(default_factory=list)
    writers: list[HookBase] = field(default_factory=list)
    savers: list[Saver] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)

    @classmethod
    def of(cls, registered: Iterable[HookBase]) -> "HookGroups":
        groups = cls()
        for hook in registered:
            name = next((n for kind, n in _GROUP_OF.items() if isinstance(hook, kind)), "users")
            if getattr(hook, "before_evaluation", isinstance(hook, _BEFORE_EVALUATION)):
                name = "before_evaluation"
            getattr(groups, name).append(hook)
        return groups

    def evaluations_due(self, iteration: int) -> list[EvalHook]:
        return [each for each in self.evaluations if each.is_due(iteration)]

    def leave_out(self, others: Container[HookBase]) -> None:
        self.best = [hook for hook in self.best if hook not in others]
        self.users = [hook for hook in self.users if hook not in others]

    def users_after(self, scores: Container[str]) -> list[HookBase]:
        """Users' hooks. A `BestCheckpointer` of one of `scores` saves before any other can act."""
        return sorted(self.users, key=lambda hook: d2compat.metric_of(hook) not in scores)


def spans_the_step(hook: HookBase) -> bool:
    """Whether `hook` has both a `before_step` and an `after_step`, which may need the former."""
    return d2compat.acts_in(hook, "before_step") and d2compat.acts_in(hook, "after_step")


def owed_hooks(registered: list[HookBase], phase: Phase | None, evaluates: bool) -> list[HookBase]:
    """The users' hooks still to run for the resumed step, which `evaluates` again or does not."""
    groups = HookGroups.of(registered)
    if phase is not None:
        return [
            h for h in groups.users if phase is Phase.BEFORE_EVALUATION and not spans_the_step(h)
        ]
    if not evaluates:
        return []
    # A checkpoint from before 0.3.0 does not say. Those releases saved it after the hooks that have
    # a `before_step` or were registered before the evaluation, unless such a hook read scores.
    earlier = registered[: registered.index(groups.evaluations[0])]
    done = [
        hook
        for hook in groups.users
        if (hook in earlier or spans_the_step(hook)) and d2compat.acts_in(hook, "after_step")
        if not getattr(hook, "reads_scores", isinstance(hook, hooks.BestCheckpointer))
    ]
    if done:
        logger.warning(
            f"The release that wrote this checkpoint ran "
            f"{', '.join(type(hook).__name__ for hook in done)} ahead of the evaluation, so the "
            f"resumed step does not run that again. CHANGELOG.md has the upgrade step."
        )
    return [hook for hook in groups.users if hook not in done]
