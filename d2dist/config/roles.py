"""What each key of a config decides. Resumes, requeues, `eval` and `status` all go by this."""

import enum
import fnmatch
import functools
import re
from collections.abc import Sequence

IGNORE = "d2dist.resume.ignore"
OUTPUT_DIRS = "train.output_dir", "OUTPUT_DIR"
INITIAL_WEIGHTS = "train.init_checkpoint", "MODEL.WEIGHTS"
SEEDS = "train.seed", "SEED"


class Role(enum.Enum):
    TRAINING = "decides the weights"
    SCORING = "decides the score of given weights"
    LOCATION = "says where something lies"
    OPERATION = "decides no result"

    @property
    def decides_a_result(self) -> bool:
        return self in (Role.TRAINING, Role.SCORING)


# The first row that has a pattern for a key gives its role. A pattern also covers the keys below.
_TABLE = [
    (Role.LOCATION, "train.output_dir OUTPUT_DIR dataloader.evaluator*.output_dir"),
    (Role.OPERATION, "dataloader.*.num_workers dataloader.*.persistent_workers"),
    (Role.OPERATION, "dataloader.*.prefetch_factor dataloader.*.pin_memory"),
    (Role.OPERATION, "dataloader.train.max_bad_samples DATALOADER.NUM_WORKERS"),
    (Role.OPERATION, "train.device model.device train.model_ema.device MODEL.DEVICE"),
    (Role.OPERATION, "train.cudnn_benchmark CUDNN_BENCHMARK model.vis_period VIS_PERIOD"),
    (Role.OPERATION, "train.log_period train.writers train.wandb"),
    (Role.OPERATION, "train.eval_period TEST.EVAL_PERIOD train.best_checkpoint"),
    (Role.OPERATION, "train.checkpointer SOLVER.CHECKPOINT_PERIOD"),
    (Role.OPERATION, "train.ddp.find_unused_parameters train.model_ema.use_ema_weights_*"),
    (Role.OPERATION, "d2dist.launch d2dist.preemption d2dist.resume d2dist.data d2dist.checks"),
    (Role.OPERATION, "d2dist.split_guard d2dist.sampler.load_once_per_node d2dist.eval.evaluator"),
    (Role.TRAINING, "TEST.PRECISE_BN"),
    (Role.SCORING, "dataloader.test dataloader.evaluator dataloader.val_loss d2dist.eval"),
    (Role.SCORING, "model*.test_score_thresh model*.test_nms_thresh model*.test_topk_*"),
    (Role.SCORING, "model.max_detections_per_image model.combine_*_thresh"),
    (Role.SCORING, "model.select_box_nums_for_evaluation"),  # detrex's
    (Role.SCORING, "TEST DATASETS.TEST DATASETS.*_TEST INPUT.M??_SIZE_TEST"),
    (Role.SCORING, "MODEL.*_THRESH_TEST MODEL.*TOPK*_TEST MODEL.PANOPTIC_FPN.COMBINE MODEL.*.TEST"),
]


def role_of(key: str, ignored: Sequence[str] = ()) -> Role:
    """The role of `key`, which is training unless the table or an `ignored` pattern lists it."""
    rows = [(Role.OPERATION, " ".join(ignored)), *_TABLE]
    return next((role for role, patterns in rows if _compiled(patterns).match(key)), Role.TRAINING)


@functools.cache
def _compiled(patterns: str) -> re.Pattern:
    forms = [pattern + below for pattern in patterns.split() for below in ("", ".*")]
    return re.compile("|".join(map(fnmatch.translate, forms)) or "$")
