"""A LazyConfig script that knows nothing of d2dist. As detrex's do, it has rates of its own."""

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import SimpleTrainer, default_argument_parser, default_setup, hooks, launch
from detectron2.engine.defaults import create_ddp_model, default_writers
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm


def main(args):
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    default_setup(cfg, args)
    model = instantiate(cfg.model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0125)
    loader = instantiate(cfg.dataloader.train)
    trainer = SimpleTrainer(create_ddp_model(model, **cfg.train.ddp), loader, optimizer)
    checkpointer = DetectionCheckpointer(model, cfg.train.output_dir, trainer=trainer)

    def test():
        data = cfg.dataloader
        return inference_on_dataset(model, instantiate(data.test), instantiate(data.evaluator))

    trainer.register_hooks([hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))])
    if comm.is_main_process():
        writers = default_writers(cfg.train.output_dir, cfg.train.max_iter)
        trainer.register_hooks([hooks.PeriodicCheckpointer(checkpointer, **cfg.train.checkpointer)])
        trainer.register_hooks([hooks.PeriodicWriter(writers, cfg.train.log_period)])
    trainer.register_hooks([hooks.EvalHook(cfg.train.eval_period, test)])
    checkpointer.resume_or_load(cfg.train.init_checkpoint, resume=args.resume)
    has_resumed = args.resume and checkpointer.has_checkpoint()
    trainer.train(trainer.iter + 1 if has_resumed else 0, cfg.train.max_iter)


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))
