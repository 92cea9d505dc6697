"""How far a step has come, and the scores so far. The step boundary advances it."""

import enum
from dataclasses import dataclass, field

from d2dist.output_dir.scores import Tests


class Phase(str, enum.Enum):
    """The phases of a step, in their order. Only a step that is evaluated has the second."""

    TRAINING = "training"  # from `before_step` until the hooks before the evaluation have run
    BEFORE_EVALUATION = "before_evaluation"  # a resume from here owes the next phase
    EVALUATION_AND_HOOKS = "evaluation_and_hooks"  # with the best weights and the writers
    SAVING = "saving"
    DONE = "done"


@dataclass
class Progress:
    phase: Phase | None = Phase.DONE  # None after a resume from a checkpoint that does not say
    evaluated_at: int = -1  # the last iteration after which an evaluation ran to its end
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # by iteration
    tests: Tests = field(default_factory=dict)  # those of the last evaluation
    # Before an evaluation: what the step has logged, as [value, iteration, is smoothed] by name.
    scalars: dict[str, list] = field(default_factory=dict)
