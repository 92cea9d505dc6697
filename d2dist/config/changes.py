"""What differs between two configs' values, and whether that affects the training."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from d2dist.errors import CheckpointError, first_few

Values = dict[str, Any]
UNSET = {"object": "unset"}

_OF_THE_TESTS = (
    "dataloader.test.* dataloader.evaluator.* dataloader.val_loss.* test.* *.test *.test_* *_test"
)
# Whether a key affects the training, by the first row that has a pattern for it in lower case. A
# key that none matches does.
_AFFECTS_TRAINING = [
    (False, "*workers *.prefetch_factor *.pin_memory *.device *cudnn_benchmark"),
    (False, "*.eval_period *.log_period *vis_period *.checkpoint_period"),
    (False, "*.load_once_per_node *.max_bad_samples *_eval_only"),
    (True, "dataloader.train.* train.ddp.fp16_compression"),
    (False, "dataloader.* test.* *.test *.test.* *.test_* *_test"),
    (False, "train.checkpointer* train.best_checkpoint* train.wandb* train.writers* train.ddp.*"),
    (False, "d2dist.launch.* d2dist.preemption.* d2dist.resume.* d2dist.eval.* d2dist.split_guard"),
]
_INITIAL_WEIGHTS = "train.init_checkpoint", "MODEL.WEIGHTS"
_KEYS_OF_CREDENTIALS = (
    "token *hf_token *auth_token *access_token *api_token *api_key *secret* *password"
)
_NAMES_OF_CREDENTIALS = re.compile(
    r"\b(token|secret|password|passwd|credentials|api ?key|access key)\b"
)
_NAMES_OF_LONG_CREDENTIALS = re.compile(r"\b(key|pass|pat|auth|cookie)\b")  # or of "giou"
_LONG = 16
_PASSWORD_IN_A_URL = re.compile(r"://[^/@]+@")
# The variables in which one attempt differs from the next.
_OF_AN_ATTEMPT = re.compile(
    r"HOSTNAME|SLURM\w*_(NODENAME|NODELIST|RESTART_COUNT|JOB_?ID|STEP_?ID|TIME)"
)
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
        """False for paths, tokens, workers, periods and the keys that only an evaluation reads."""
        if from_environment := [each for each in (self.old, self.new) if _is_hidden(each)]:
            return any(each["digest"] for each in from_environment)
        if self.key in _INITIAL_WEIGHTS:  # they may have moved, or be left out on a resume
            is_given = isinstance(self.new, str) and self.new != ""
            return is_given and _name(self.old) != _name(self.new)
        if self.is_a_path_or_a_token:
            return False
        for affects, patterns in _AFFECTS_TRAINING:
            if any(fnmatchcase(self.key.lower(), pattern) for pattern in patterns.split()):
                return affects
        return True

    @property
    def affects_scores(self) -> bool:
        key = self.key.lower()
        is_of_a_test = any(fnmatchcase(key, each) for each in _OF_THE_TESTS.split())
        return is_of_a_test and not key.endswith(("workers", "output_dir", "eval_period"))

    @property
    def is_a_path_or_a_token(self) -> bool:
        """Such a value says how to reach something, and may differ from attempt to attempt."""
        texts = [each for each in (self.old, self.new) if isinstance(each, str)]
        names_a_path = re.split(r"[._]", self.key.lower())[-1] in _LAST_WORDS_OF_PATHS
        name = self.key.lower().rpartition(".")[2]
        names_a_token = any(fnmatchcase(name, each) for each in _KEYS_OF_CREDENTIALS.split())
        return bool(texts) and (names_a_path or names_a_token or all(map(_is_a_path, texts)))

    @property
    def is_in_optimizer(self) -> bool:
        return self.key.startswith(_OF_THE_OPTIMIZER)

    def __str__(self) -> str:
        if _is_hidden(self.new):  # an earlier release stored the old value itself
            return f"{self.key} has changed, and comes from {shown(self.new)}"
        return f"{self.key} was {shown(self.old)} and is now {shown(self.new)}"


def differences(old: Values, new: Values) -> list[Change]:
    pairs = ((key, old.get(key, UNSET), new.get(key, UNSET)) for key in old | new)
    return [Change(*pair) for pair in pairs if not _is_equal(*pair)]


def hidden(key: str, value: Any, variables: Iterable[str]) -> dict[str, Any]:
    """What is stored of a value from the environment: a digest, if it decides the experiment."""
    names = sorted(variables)
    may_change = _is_a_credential(" ".join(names), value) or all(
        map(_OF_AN_ATTEMPT.fullmatch, names)
    )
    decides = not may_change and Change(key, UNSET, value).affects_training
    source = ", ".join(f"${{oc.env:{name}}}" for name in names)
    return {"object": source, "digest": _digest(key, value) if decides else None}


def comparable(key: str, value: Any) -> Any:
    """A value as runs are compared by it. What may be a credential shows only as a digest."""
    if not isinstance(value, str):
        return _wherever_defined(value)
    if _is_a_credential(key.rpartition(".")[2], value) or _PASSWORD_IN_A_URL.search(value):
        return {"object": "hidden", "digest": _digest(key, value)}
    return value


def hidden_as_in(now: Values, old: Values) -> Values:
    """`old`, without the environment's values that an earlier release has stored in it."""
    bare = [key for key in old if _is_hidden(now.get(key)) and not _is_hidden(old[key])]
    return old | {k: {**now[k], "digest": now[k]["digest"] and _digest(k, old[k])} for k in bare}


def of_the_training(values: Values) -> Values:
    return {key: v for key, v in values.items() if Change(key, UNSET, v).affects_training}


def require_steps(checkpoint: Path, done: int, max_iter: int, changes: list[Change]) -> None:
    """Refuse a resume that has no step to train, unless it is of the same experiment."""
    if done > max_iter:
        raise CheckpointError(
            f"max_iter is {max_iter}, but {checkpoint} has already trained for {done} steps. Raise "
            f"it, or choose another train.output_dir for a shorter run."
        )
    if done == max_iter:
        require_same_training(f"{checkpoint} leaves no step to train", changes)


def require_same_training(why_it_ends: str, changes: list[Change]) -> None:
    """Refuse to pass a finished run's result off as this config's."""
    if found := [each for each in changes if each.affects_training]:
        raise CheckpointError(
            f"{why_it_ends}, and was trained differently: {first_few(found, 8, '; ')}. Choose "
            f"another train.output_dir for a new experiment, or set "
            f"d2dist.resume.allow_changes=true to evaluate that checkpoint."
        )


def _name(path: Any) -> str:
    return str(path).rpartition("/")[2]


def _is_a_credential(name: str, value: Any) -> bool:
    if not isinstance(value, str) or re.fullmatch(r"[\d.e+-]+", value):
        return False
    words = name.lower().replace("_", " ")
    is_long = len(value) >= _LONG and _NAMES_OF_LONG_CREDENTIALS.search(words)
    return bool(is_long or _NAMES_OF_CREDENTIALS.search(words))


def _is_a_path(text: str) -> bool:
    """Whether `text` is a path, and no name such as "timm/resnet50".

    A config has no type for a path, and a finished run must still evaluate once its data has moved.
    """
    has_suffix = "/" in text and Path(text).suffix[1:].isalpha()
    return text.startswith(("/", "./", "../")) or "://" in text or has_suffix


def _is_hidden(value: Any) -> bool:
    return isinstance(value, dict) and "digest" in value


def _digest(key: str, value: Any) -> str:
    """Slow to compute and only 32 bits long, so that it shows a change and not the value."""
    text = _name(value) if key in _INITIAL_WEIGHTS else json.dumps(value).strip('"')
    return _slow_digest(key, text)


@functools.lru_cache(64)  # the runs of a sweep mostly share their values
def _slow_digest(key: str, text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), 20_000, 4).hex()


def _is_equal(key: str, one: Any, other: Any) -> bool:
    if (_is_hidden(one) or _is_hidden(other)) and UNSET not in (one, other):
        digests = {v["digest"] if _is_hidden(v) else _digest(key, v) for v in (one, other)}
        return None in digests or len(digests) == 1
    one, other = _wherever_defined(one), _wherever_defined(other)
    return one == other or json.dumps(one) == json.dumps(other)  # the second for NaN


def _wherever_defined(value: Any) -> Any:
    """An object of d2dist's goes by its name alone, since a release may move it to another file."""
    if isinstance(value, dict) and value.get("object", "").startswith("d2dist."):
        return {"object": f"d2dist.{value['object'].rpartition('.')[2]}"}
    return value


def shown(value: Any) -> str:
    if type(value) is dict and value.keys() & {"object", "items"}:
        return value.get("object") or f"a list of {value['items']}"
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
