"""Every speed-up really runs on the GPU: in a trial that checks its gradients, and under AMP."""

import contextlib
import math
from unittest import mock

import torch
from detectron2.utils.events import EventStorage

from d2dist import Trainer, compat
from d2dist.settings import SPEEDUPS
from d2dist.speedups import channels_last, fold_norms, merge_levels, sparse_rpn, trial
from d2dist.speedups.mask_targets import SharedPolygons
from d2dist.speedups.prefetch import Prefetch
from d2dist.training.trial_jobs import run_trial
from tests.speedups.detectors import detector, sample

BATCH = [sample(256, 256)]  # the smallest on which sparse_rpn acts
# What each calls only when it does its work.
AT_WORK = {
    "fold_norms": (fold_norms._Folds, "_compute"),
    "sparse_rpn": (sparse_rpn, "_sparse_gradients"),
    "channels_last": (channels_last, "_to_channels_last"),
    "merge_levels": (merge_levels._MergingRPN, "_decode_proposals"),
    "mask_targets": (SharedPolygons, "crop_and_resize"),
    "prefetch": (Prefetch, "_moved"),
}


@contextlib.contextmanager
def all_at_work():
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(*place, autospec=True, side_effect=getattr(*place))
            )
            for name, place in AT_WORK.items()
        }
        yield
    assert not (idle := [name for name in SPEEDUPS if not spies[name].called]), idle


def trainer_of(**options):
    model = detector().cuda()
    return Trainer(model, [BATCH] * 2, torch.optim.SGD(model.parameters(), 1e-4), **options)


def check_the_trial():
    """Without TF32, it checks each in float32, whether or not that is faster."""
    with mock.patch.object(trial, "LONGEST_S", math.inf), compat.without_tf32(), all_at_work():
        result = run_trial(trainer_of(), BATCH, trial.Result(1, ()), [1], SPEEDUPS, math.inf)
    assert [row.choice for row in result.rows] == ["unsplit", *SPEEDUPS], result
    for row in result.rows:
        assert row.verdict in ("kept", "slower", "not 5% faster, with all the others"), result


def check_amp():
    trainer = trainer_of(amp=True, speedups=SPEEDUPS)
    with all_at_work():
        trainer.train(0, 2)
    assert len(trainer.storage.history("total_loss").values()) == 2


if __name__ == "__main__":
    with EventStorage():
        check_the_trial()
    check_amp()
