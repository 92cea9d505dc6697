"""Records real ranks' times for test_stragglers.py: `python -m tests.cluster.record_steps`.

The runs really sleep, so the machine should be idle.
"""

import json
import tempfile
from pathlib import Path

from tests.runs import Run

PATH = Path(__file__).with_name("recorded_steps.json")
SIZES = "dataloader.train.mapper.widths=[16,20,24,32,40,48]"
RUNS = {
    "slow forward pass": "model.forward_s=[0.02,0.08]",
    "slow backward pass": "model.backward_s=[0.07,0]",
    "slow, with a collective": "model.forward_s=[0.02,0.08] model.collective=seen",
    "slow workers": "dataloader.train.mapper.seconds=[0,0.3] dataloader.train.num_workers=2",
    "slow on the larger images": f"{SIZES} model.power=2 model.forward_s=[0.08,0.04]",
    "larger images": f"{SIZES} model.power=2 model.forward_s=[0.06]",
    # The other rank waits for rank 0's hook, in DDP's broadcast or in the model's collective.
    "a hook": "train.hooks.0.seconds=[0.04,0]",
    "a hook, with an unseen collective": "train.hooks.0.seconds=[0.04,0] model.collective=unseen "
    "train.ddp.broadcast_buffers=false",
}
RECORDER = """
from d2dist.cluster.stragglers import Stragglers
from tests.programs.faults import trace

def _add(found, step, add=Stragglers.add):
    trace("times", times=[each.round(4).tolist() for each in step])
    return add(found, step)

Stragglers.add = _add
"""


def record(words):
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), "paced_config.py")
        run.edit(RECORDER)
        run.start("--num-gpus=2", *words.split()).succeeds()
        return [event["times"] for event in run.trace("times")]


if __name__ == "__main__":
    runs = [f'"{name}": {json.dumps(record(words))}' for name, words in RUNS.items()]
    PATH.write_text("{\n" + ",\n".join(runs) + "\n}\n")
