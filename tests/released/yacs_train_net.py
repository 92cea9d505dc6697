"""A yacs script with `d2dist.DefaultTrainer`, which takes its parts from a LazyConfig."""

from d2dist import DefaultTrainer, launch  # isort: skip  # first, as torch 2.16 needs
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.engine import default_argument_parser, default_setup


def main(args):
    parts = LazyConfig.load(args.config_file)

    class Trainer(DefaultTrainer):
        micro_batch_size = 1

        @classmethod
        def build_model(cls, cfg):
            return instantiate(parts.model)

        @classmethod
        def build_train_loader(cls, cfg):
            return super().build_train_loader(
                cfg, mapper=instantiate(parts.dataloader.train.mapper)
            )

    cfg = get_cfg()
    cfg.update(SEED=5, OUTPUT_DIR="output")
    cfg.DATASETS.TRAIN, cfg.DATALOADER.NUM_WORKERS = ("blank",), 2
    cfg.SOLVER.update(IMS_PER_BATCH=4, MAX_ITER=16, STEPS=(9,), GAMMA=0.5, WARMUP_ITERS=0)
    cfg.SOLVER.update(BASE_LR=0.25, MOMENTUM=0.5, WEIGHT_DECAY=0.0, WEIGHT_DECAY_BIAS=0.0)
    default_setup(cfg, args)
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args=(args,))
