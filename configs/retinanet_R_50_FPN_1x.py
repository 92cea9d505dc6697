"""detectron2's RetinaNet recipe for COCO, unchanged: short edge 640-800, 16 images a step."""

from detectron2 import model_zoo

_stock = model_zoo.get_config("COCO-Detection/retinanet_R_50_FPN_1x.py")

model = _stock.model
dataloader = _stock.dataloader
optimizer = _stock.optimizer
lr_multiplier = _stock.lr_multiplier
train = _stock.train
