"""What differs between two configs' values, and whether that affects the training."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from d2dist.errors import CheckpointError, first_few

Values = dict[str, Any]
UNSET = {"object": "unset"}

# Whether a key affects the training, by the first row that has a pattern for it in lower case. A
# key that none matches does.
_AFFECTS_TRAINING = [
    (False, "*workers *.prefetch_factor *.pin_memory *.device *cudnn_benchmark"),
    (False, "*.eval_period *.log_period *vis_period *.checkpoint_period"),
    (False, "*.load_once_per_node *.max_bad_samples *_eval_only"),
    (True, "dataloader.train.* train.ddp.fp16_compression"),
    (False, "dataloader.* test.* *.test *.test.* *.test_* *_test"),
    (False, "train.checkpointer* train.best_checkpoint* train.wandb* train.writers* train.ddp.*"),
    (False, "d2dist.launch.* d2dist.preemption.* d2dist.resume.* d2dist.split_guard"),
]
_INITIAL_WEIGHTS = "train.init_checkpoint", "MODEL.WEIGHTS"
_LAST_WORDS_OF_PATHS = "dir", "folder", "root", "path", "file"
_OF_THE_OPTIMIZER = (
    *("optimizer.", "lr_multiplier."),
    *("SOLVER.BASE_LR", "SOLVER.MOMENTUM", "SOLVER.WEIGHT_DECAY"),
)


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def affects_training(self) -> bool:
        """False for paths, workers, periods and the keys that only an evaluation reads."""
        key, texts = self.key.lower(), [v for v in (self.old, self.new) if isinstance(v, str)]
        if self.key in _INITIAL_WEIGHTS:  # they may have moved, or be left out on a resume
            return bool(self.new in texts and self.new) and _name(self.old) != _name(self.new)
        names_a_path = key.replace("_", ".").rpartition(".")[2] in _LAST_WORDS_OF_PATHS
        if texts and (names_a_path or all(map(_is_a_path, texts))):
            return False
        for affects, patterns in _AFFECTS_TRAINING:
            if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                return affects
        return True

    @property
    def is_in_optimizer(self) -> bool:
        return self.key.startswith(_OF_THE_OPTIMIZER)

    def __str__(self) -> str:
        return f"{self.key} was {_shown(self.old)} and is now {_shown(self.new)}"


def differences(old: Values, new: Values) -> list[Change]:
    pairs = ((key, old.get(key, UNSET), new.get(key, UNSET)) for key in old | new)
    return [Change(*pair) for pair in pairs if not _is_equal(*pair[1:])]


def require_steps(checkpoint: Path, done: int, max_iter: int, changes: list[Change]) -> None:
    """Refuse a resume that would pass a finished run's result off as this config's."""
    if done > max_iter:
        raise CheckpointError(
            f"max_iter is {max_iter}, but {checkpoint} has already trained for {done} steps. Raise "
            f"it, or choose another train.output_dir for a shorter run."
        )
    if done == max_iter and (found := [each for each in changes if each.affects_training]):
        raise CheckpointError(
            f"{checkpoint} leaves no step to train, and was trained differently: "
            f"{first_few(found, 8, '; ')}. Choose another train.output_dir for a new experiment, "
            f"or set d2dist.resume.allow_changes=true to evaluate that checkpoint."
        )


def _name(path: Any) -> str:
    return str(path).rpartition("/")[2]


def _is_a_path(text: str) -> bool:
    """Whether `text` is a path, and no name such as "timm/resnet50".

    A config has no type for a path, and a finished run must still evaluate once its data has moved.
    """
    has_suffix = "/" in text and Path(text).suffix[1:].isalpha()
    return text.startswith(("/", "./", "../")) or "://" in text or has_suffix


def _is_equal(one: Any, other: Any) -> bool:
    one, other = _wherever_defined(one), _wherever_defined(other)
    return one == other or json.dumps(one) == json.dumps(other)  # the second for NaN


def _wherever_defined(value: Any) -> Any:
    """An object of d2dist's goes by its name alone, since a release may move it to another file."""
    if isinstance(value, dict) and value.get("object", "").startswith("d2dist."):
        return {"object": f"d2dist.{value['object'].rpartition('.')[2]}"}
    return value


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return value.get("object") or f"a list of {value['items']}"
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
