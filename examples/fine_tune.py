"""Fine-tunes COCO's RetinaNet on data/train.json, and scores it on data/val.json."""

from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader, get_detection_dataset_dicts
from detectron2.data.datasets import register_coco_instances

for _part in ("train", "val"):
    register_coco_instances(f"my_{_part}", {}, f"data/{_part}.json", "data/images")

model = model_zoo.get_config("common/models/retinanet.py").model
model.num_classes = 3  # as many as data/train.json has categories

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train.dataset.names, dataloader.test.dataset.names = "my_train", "my_val"
dataloader.train.mapper.use_instance_mask = False
dataloader.train.total_batch_size = 4
dataloader.val_loss = L(build_detection_test_loader)(
    dataset=L(get_detection_dataset_dicts)(names="my_val"), mapper="${..train.mapper}"
)

optimizer = model_zoo.get_config("common/optim.py").SGD
optimizer.lr = 0.0025
lr_multiplier = model_zoo.get_config("common/coco_schedule.py").lr_multiplier_1x
lr_multiplier.warmup_length = 0.1

train = model_zoo.get_config("common/train.py").train
train.init_checkpoint = model_zoo.get_checkpoint_url("COCO-Detection/retinanet_R_50_FPN_3x.yaml")
train.update(output_dir="output/fine_tune", max_epochs=20, eval_period=80, seed=0)
train.best_checkpoint = dict(metric="bbox/AP", patience=5)
