SCORES: {3: 10.0, 7: 50.0, 11: 20.0, 16: 30.0}
dataloader:
  evaluator: {_target_: builtins.Scripted}
  test:
    _target_: detectron2.data.build_detection_test_loader
    dataset: {_target_: detectron2.data.get_detection_dataset_dicts, names: blank}
    mapper: {_target_: detectron2._cfg_loaderef50.config.py.Mapper}
  train:
    _target_: d2dist.build_train_loader
    dataset: {_target_: d2dist.get_shared_dataset_dicts, names: blank}
    mapper: {_target_: detectron2._cfg_loaderef50.config.py.Mapper}
    num_workers: 2
    seed: ${train.seed}
    total_batch_size: 4
lr_multiplier:
  _target_: fvcore.common.param_scheduler.MultiStepParamScheduler
  milestones: [9]
  num_updates: 16
  values: [1.0, 0.5]
model: {_target_: detectron2._cfg_loaderef50.config.py.Model}
optimizer:
  _target_: torch.optim.SGD
  lr: 0.25
  momentum: 0.5
  params: {_target_: detectron2._cfg_loaderef50.config.py.<lambda>}
train:
  best_checkpoint: {metric: toy/score, patience: 5}
  checkpointer: {period: 100}
  ddp: {broadcast_buffers: false}
  device: cpu
  eval_period: 4
  hooks:
  - {_target_: builtins.AroundTheStep}
  - {_target_: builtins.Counting, stride: 1}
  - {_target_: builtins.Counting, stride: 3}
  - {_target_: builtins.AddingTheScore}
  - {_target_: detectron2.engine.BestCheckpointer, eval_period: 4, file_prefix: stock_best, val_metric: toy/score}
  - {_target_: d2dist.UsefulShare, period: 4}
  init_checkpoint: ''
  log_period: 2
  max_iter: 16
  model_ema: {decay: 0.5, enabled: true}
  output_dir: output
  seed: 5
