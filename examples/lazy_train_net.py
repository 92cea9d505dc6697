"""A LazyConfig script of your own, with d2dist's launch, planned batches, preemption and resume."""

from argparse import Namespace

from d2dist import launch  # isort: skip  # first, as torch 2.16 needs
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import default_argument_parser, default_setup, hooks
from detectron2.evaluation import inference_on_dataset

import d2dist


def main(args: Namespace) -> None:
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    cfg.dataloader.train._target_ = d2dist.build_train_loader
    default_setup(cfg, args)

    model = instantiate(cfg.model).to(cfg.train.device)
    cfg.optimizer.params.model = model
    trainer = d2dist.Trainer(
        d2dist.create_ddp_model(model, **cfg.train.ddp),
        instantiate(cfg.dataloader.train),
        instantiate(cfg.optimizer),
        amp=cfg.train.amp.enabled,
    )

    def evaluate() -> dict:
        data = cfg.dataloader
        return inference_on_dataset(model, instantiate(data.test), instantiate(data.evaluator))

    checkpointer = d2dist.Checkpointer(model, cfg.train.output_dir, trainer=trainer)
    scheduler = hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))
    own_hooks = d2dist.training_hooks(
        checkpointer,
        evaluate,
        max_iter=cfg.train.max_iter,
        eval_period=cfg.train.eval_period,
        **cfg.train.checkpointer,
    )
    trainer.register_hooks([hooks.IterationTimer(), scheduler, *own_hooks])
    checkpointer.resume_or_load(cfg.train.init_checkpoint, resume=args.resume)
    trainer.train(checkpointer.start_iter, cfg.train.max_iter)


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))
