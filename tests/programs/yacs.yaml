MODEL:
  META_ARCHITECTURE: RetinaNet
  DEVICE: cpu
  PIXEL_STD: [58.0, 58.0, 58.0]
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS: {STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 8, WIDTH_PER_GROUP: 2, OUT_FEATURES: [res3, res4, res5]}
  FPN: {IN_FEATURES: [res3, res4, res5], OUT_CHANNELS: 8}
  # Without p6 and p7: on their 1 x 1 maps, even two uninterrupted runs differ in the last bits.
  RETINANET: {NUM_CLASSES: 3, NUM_CONVS: 1, IN_FEATURES: [p3, p4, p5]}
DATASETS: {TRAIN: [tiny], TEST: [tiny]}
DATALOADER: {NUM_WORKERS: 2}
INPUT: {MIN_SIZE_TRAIN: [96, 128], MIN_SIZE_TEST: 32}
SOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 4, CHECKPOINT_PERIOD: 2, STEPS: [3], WARMUP_ITERS: 2}
