"""A yacs script that knows nothing of d2dist. $HABITS chooses among those of published projects."""

import contextlib
import multiprocessing
import os
import shutil
import weakref

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import (
    DefaultTrainer,
    HookBase,
    SimpleTrainer,
    default_argument_parser,
    default_setup,
    hooks,
    launch,
)
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage
from torch.nn.parallel import DistributedDataParallel

from tests.programs.faults import act, trace

HABITS = os.environ.get("HABITS", "").split()
SCALE = 1.0


@META_ARCH_REGISTRY.register()
class Toy(torch.nn.Module):
    """It learns the images' brightness, and finds one box of its last class in each."""

    def __init__(self, cfg):
        super().__init__()
        self.num_classes = cfg.MODEL.TOY.NUM_CLASSES
        self.level = torch.nn.Linear(1, 1)
        self.drop = torch.nn.Dropout(0.5)
        self.register_buffer("extra", torch.zeros(()))

    def forward(self, batch):
        if not self.training:
            return [{"instances": self._found_in(image)} for image in batch]
        iteration = get_event_storage().iter
        trace("step", iteration=iteration, images=len(batch), drops=self.drop.training)
        act(f"step {iteration}")
        guesses = self.level(self.drop(self.extra.new_ones(len(batch), 1)))[:, 0] + self.extra
        means = torch.stack([image["image"].float().mean() / 255 for image in batch])
        return {"loss": (SCALE * guesses - means.to(guesses.device)).square().mean()}

    def _found_in(self, image):
        height, width = image["height"], image["width"]
        return Instances(
            (height, width),
            pred_boxes=Boxes(torch.tensor([[0, 0, width / 2, height / 2]])),
            scores=(SCALE * self.level.bias.detach()).sigmoid(),
            pred_classes=torch.tensor([self.num_classes - 1]),
        )


class Average:
    """As DiffusionDet's, it is the checkpointer's and no hook's."""

    def __init__(self):
        self.bias = torch.zeros(1)

    def state_dict(self):
        return {"level.bias": self.bias}

    def load_state_dict(self, state):
        self.bias = state["level.bias"]


class Averaging(HookBase):
    def after_step(self):
        average = self.trainer.average
        average.bias = 0.5 * average.bias + 0.5 * self.trainer.net.level.bias.detach().cpu()


class SecondLoader(HookBase):
    def __init__(self, cfg):
        self.batches = iter(build_detection_train_loader(cfg))

    def before_train(self):
        self.later = iter(build_detection_train_loader(self.trainer.cfg))
        torch.rand(())  # as the iterator of a DataLoader does

    def after_step(self):
        images = [*next(self.batches), *next(self.later)]
        self.trainer.net.extra += sum(image["image_id"] for image in images) / 1e4


class SwappingLoader(HookBase):
    has_swapped = False

    def before_step(self):
        if self.trainer.iter >= 2 and not self.has_swapped:
            self.has_swapped, stepper = True, self.trainer._trainer
            stepper.data_loader = build_detection_train_loader(self.trainer.cfg, total_batch_size=2)
            name = next(name for name in vars(stepper) if name.startswith("_data_loader_iter"))
            setattr(stepper, name, iter(stepper.data_loader))


class Counting(DetectionCheckpointer):
    """It adds an entry to each file that it saves."""

    steps = 0

    def save(self, name, **kwargs):
        super().save(name, steps=self.steps, **kwargs)

    def load(self, path, *args, **kwargs):
        rest = super().load(path, *args, **kwargs)
        self.steps = rest.get("steps", 0)
        return rest


class Labelling(hooks.PeriodicCheckpointer):
    def after_step(self):
        self.step(self.trainer.iter, label="mine")


class OwnStep(SimpleTrainer):
    def run_step(self):
        losses = self.model(next(self._data_loader_iter))
        sum(losses.values()).backward()
        if self.iter % 2:  # it adds up the gradients of two iterations
            self.optimizer.step()
            self.optimizer.zero_grad()
        self._write_metrics(losses, 0.0)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch[::-1] for batch in self.loader)


class Trainer(DefaultTrainer):
    def __init__(self, cfg):
        if "own_init" not in HABITS:
            self.average = Average()
            super().__init__(cfg)
            self.net = self.checkpointer.model
            self.checkpointer.add_checkpointable("ema_state", self.average)
            return
        super(DefaultTrainer, self).__init__()
        self.cfg, self.start_iter, self.max_iter = cfg, 0, cfg.SOLVER.MAX_ITER
        self.average, model = Average(), self.build_model(cfg)
        self.net, optimizer = model, self.build_optimizer(cfg, model)
        if comm.get_world_size() > 1:
            ids = [comm.get_local_rank()]
            model = DistributedDataParallel(model, device_ids=ids, broadcast_buffers=False)
        stepper = OwnStep if "own_step" in HABITS else SimpleTrainer
        self._trainer = stepper(model, self.build_train_loader(cfg), optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        held = {"trainer": weakref.proxy(self)}
        if "old_checkpointer" in HABITS:
            held = {"optimizer": optimizer, "scheduler": self.scheduler}
        kind = Counting if "own_checkpointer" in HABITS else DetectionCheckpointer
        self.checkpointer = kind(model, cfg.OUTPUT_DIR, ema_state=self.average, **held)
        self.register_hooks(self.build_hooks())

    @classmethod
    def build_train_loader(cls, cfg):
        loader = build_detection_train_loader(cfg, mapper=DatasetMapper(cfg, True))
        return Wrapper(loader) if "wrapped_loader" in HABITS else loader

    @classmethod
    def build_evaluator(cls, cfg, name):
        return COCOEvaluator(name, cfg, True, os.path.join(cfg.OUTPUT_DIR, "inference"))

    def build_hooks(self):
        own = [Averaging(), *super().build_hooks()]
        place = next(n for n, hook in enumerate(own) if isinstance(hook, hooks.EvalHook))
        own[place] = hooks.EvalHook(self.cfg.TEST.EVAL_PERIOD, self.evaluate)
        if "own_saver" in HABITS and comm.is_main_process():
            own[place - 1] = Labelling(self.checkpointer, 3, max_to_keep=1)
        if "second_loader" in HABITS:
            own.insert(-1, SecondLoader(self.cfg))
        if "swaps_loader" in HABITS:
            own.append(SwappingLoader())
        if "stops_early" in HABITS:
            own.append(hooks.CallbackHook(after_step=lambda trainer: 1 / (trainer.iter - 4)))
        if "own_checkpointer" in HABITS:
            own.append(hooks.CallbackHook(after_step=self.count))
        if "best" in HABITS and comm.is_main_process():
            other = DetectionCheckpointer(self.model, self.cfg.OUTPUT_DIR)
            own.append(hooks.BestCheckpointer(4, other, "toy/average"))
        return own

    def count(self, _):
        self.checkpointer.steps += 1

    def evaluate(self):
        act("evaluation")
        toy = {"average": self.average.bias.item(), "scale": SCALE}
        return {**self.test(self.cfg, self.model), "toy": toy}

    def resume_or_load(self, resume):
        if "old_checkpointer" not in HABITS:
            super().resume_or_load(resume)
            return
        rest = self.checkpointer.resume_or_load(self.cfg.MODEL.WEIGHTS, resume=resume)
        self.start_iter = rest.get("iteration", -1) + 1 if resume else 0

    def run_step(self):
        OwnStep.run_step(self._trainer)

    if "outer_step" not in HABITS:
        del run_step

    def train(self):
        if "copied_loop" not in HABITS:
            super().train()
            return
        with EventStorage(self.start_iter) as self.storage:
            self.before_train()
            for self.iter in range(self.start_iter, self.max_iter):  # noqa: B020
                self.before_step()
                self.run_step()
                self.after_step()
            self.iter += 1
            self.after_train()


def plain_loop(cfg, resume):
    model = Trainer.build_model(cfg)
    optimizer = Trainer.build_optimizer(cfg, model)
    checkpointer = DetectionCheckpointer(model, cfg.OUTPUT_DIR, optimizer=optimizer)
    start = checkpointer.resume_or_load("", resume=resume).get("iteration", -1) + 1
    steps = zip(range(start, cfg.SOLVER.MAX_ITER), build_detection_train_loader(cfg), strict=False)
    with EventStorage() as storage:
        for storage.iter, batch in steps:
            trace("batch", iteration=storage.iter, ids=[image["image_id"] for image in batch])
            model(batch)["loss"].backward()
            optimizer.step()
            checkpointer.save("model", iteration=storage.iter)


def main(args):
    cfg = get_cfg()
    cfg.MODEL.TOY = CfgNode({"NUM_CLASSES": 80})
    cfg.merge_from_file(args.config_file)
    cfg.merge_from_list([*os.environ.get("OPTS", "").split(), *args.opts])
    if "clears_its_folder" in HABITS:
        shutil.rmtree(cfg.OUTPUT_DIR, ignore_errors=True)
    cfg.freeze()
    default_setup(cfg, args)
    folder = os.path.join(os.environ["DETECTRON2_DATASETS"], "tiny")
    register_coco_instances("tiny", {}, os.path.join(folder, "annotations.json"), folder)
    if args.eval_only:
        checkpointer = DetectionCheckpointer(model := Trainer.build_model(cfg), cfg.OUTPUT_DIR)
        checkpointer.resume_or_load(cfg.MODEL.WEIGHTS, resume=args.resume)
        return Trainer.test(cfg, model)
    if "plain_loop" in HABITS:
        return plain_loop(cfg, args.resume)
    if "pool" in HABITS:
        for _ in range(20):
            with multiprocessing.Pool(4) as pool:
                pool.map(abs, range(2))
    if "patched_evaluator" in HABITS:
        COCOEvaluator._derive_coco_results = lambda *_, **__: {"mine": 7.0}
    if "two_folds" in HABITS:
        register_coco_instances("other", {}, os.path.join(folder, "annotations.json"), folder)
        (fold := cfg.clone()).merge_from_list(["OUTPUT_DIR", "fold", "DATASETS.TEST", ["other"]])
        Trainer(fold).train()
        if "writes_a_result" in HABITS:
            torch.save({}, "result.pth")
    trainer = Trainer(cfg)
    if "never_resumes" not in HABITS:
        trainer.resume_or_load(resume=args.resume)
    if "frozen_dropout" in HABITS:
        trainer.net.drop.eval()
    if "two_stages" in HABITS:
        trainer.max_iter = 3
        trainer.train()
        trainer.start_iter, trainer.max_iter = 3, cfg.SOLVER.MAX_ITER
    with contextlib.suppress(ZeroDivisionError):
        return trainer.train()
    return trainer.checkpointer.save("model_final")


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--flavour", default="plain")
    args = parser.parse_args()
    if "no_launch" in HABITS:
        main(args)
    else:
        launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))
