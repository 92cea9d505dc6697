"""A script of one's own that registers a hook on either side of `training_hooks`."""

from d2dist import launch  # isort: skip  # first, as torch 2.16 needs
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import default_argument_parser, default_setup, hooks

import d2dist


def main(args):
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    cfg.dataloader.train._target_ = d2dist.build_train_loader
    default_setup(cfg, args)

    model = cfg.optimizer.params.model = instantiate(cfg.model)
    trainer = d2dist.Trainer(
        d2dist.create_ddp_model(model, **cfg.train.ddp),
        instantiate(cfg.dataloader.train),
        instantiate(cfg.optimizer),
    )
    checkpointer = d2dist.Checkpointer(model, cfg.train.output_dir, trainer=trainer)
    checkpointer.config = d2dist.config_values(cfg)
    evaluate = instantiate(cfg.dataloader.evaluator).evaluate
    own = d2dist.training_hooks(checkpointer, evaluate, max_iter=16, eval_period=4, period=100)
    first, second = (instantiate(dict(each, model=model)) for each in cfg.train.hooks[1:3])
    best = hooks.BestCheckpointer(4, checkpointer, "toy/score")
    scheduler = hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))
    trainer.register_hooks([scheduler, best, first, *own, second])
    checkpointer.resume_or_load("", resume=args.resume)
    trainer.train(checkpointer.start_iter, 16)


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args=(args,))
