"""Loads the initial weights, and judges how much of the model they fill."""

from d2dist.errors import first_few
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Note, Oddity, Refusal


def load(run: Run) -> None:
    run.require("loaded_weights")


def check(run: Run) -> Findings:
    if (fit := run.loaded_weights) is None:
        if run.starts_from_initial_weights:
            yield Note("none are named, so training starts from random ones")
        return
    if fit.unfilled and not fit.filled:
        yield Refusal(
            f"No key of {fit.path} fits the model. It has "
            f"{first_few(fit.unused or fit.misshapen) or 'no tensors'}, and the model has "
            f"{first_few(fit.unfilled)}. Give weights of this architecture, or start from random "
            f"ones with train.init_checkpoint=''."
        )
        return
    missing = [key for key in fit.unfilled if key not in fit.misshapen]
    kinds = {"Of another shape": fit.misshapen, "Missing": missing, "Not used": fit.unused}
    text = (
        f"{fit.path} fills {len(fit.filled)} of {len(fit.filled) + len(fit.unfilled)} parameter "
        f"tensors, {fit.share:.1%} of the model{fit.renaming}."
    ) + "".join(f" {kind}: {first_few(keys)}." for kind, keys in kinds.items() if keys)
    is_mostly_lost = fit.share < 0.5 and len(fit.unused) + len(fit.misshapen) > len(fit.filled)
    yield Oddity(text) if is_mostly_lost else Note(text)
