"""The stock Mask R-CNN on generated images. It knows nothing of d2dist."""

import os

from detectron2 import model_zoo
from detectron2.data.datasets import register_coco_instances

_folder = os.path.join(os.environ["DETECTRON2_DATASETS"], "tiny")
register_coco_instances("tiny", {}, os.path.join(_folder, "annotations.json"), _folder)

_stock = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py")
model, dataloader, train = _stock.model, _stock.dataloader, _stock.train
optimizer, lr_multiplier = _stock.optimizer, _stock.lr_multiplier

dataloader.train.dataset.names = dataloader.test.dataset.names = "tiny"
dataloader.train.update(total_batch_size=2, num_workers=2)
dataloader.train.mapper.augmentations[0].short_edge_length = (48, 64)
dataloader.test.num_workers = 0
dataloader.test.mapper.augmentations[0].short_edge_length = 32
dataloader.evaluator.use_fast_impl = False  # so that an uncompiled detectron2 will do
model.pixel_std = [58.0] * 3
model.proposal_generator.post_nms_topk = (16, 4)
model.roi_heads.num_classes = 3
model.roi_heads.box_predictor.update(test_score_thresh=0.0, test_topk_per_image=1)
optimizer.lr = 1e-6  # from random weights, with frozen norms
train.update(output_dir=os.path.abspath("out"), init_checkpoint="", device="cpu", max_iter=2)
