"""`plan --measure`: a run's trial, on one device that stands for any number of ranks."""

import dataclasses
import logging
import math

from detectron2.checkpoint import DetectionCheckpointer

from d2dist.checkpoint.weights import load_weights
from d2dist.errors import D2DistError
from d2dist.reports.forecast import Forecast
from d2dist.run.build import Run
from d2dist.speedups.trial import Result
from d2dist.training import tuning
from d2dist.training.micro_batch_size import sizes_of
from d2dist.training.trial_jobs import run_trial

logger = logging.getLogger(__name__)


def measure(run: Run, forecast: Forecast) -> Result:
    """Unlike a run's trial, this times every size, even those that only an override would give."""
    try:
        if path := run.initial_weights():
            load_weights(DetectionCheckpointer(run.model), path)
    except (OSError, D2DistError) as error:
        logger.warning(f"train.init_checkpoint cannot be read, so the weights are random: {error}")
    loader = dataclasses.replace(forecast.loader, window_steps=1)
    speedups = run.settings.step.speedups
    given = None if isinstance(speedups, str) else speedups
    untimed, candidates = tuning.starting_point(run.model, forecast.choice, loader, given)
    return run_trial(run.idle_trainer(), loader, untimed, sizes_of(loader), candidates, math.inf)
