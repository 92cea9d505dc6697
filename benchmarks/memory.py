"""Host memory for annotations with 4 ranks x 2 workers on a node, as the growth of total PSS."""

import argparse
import gc
import itertools
import json
import tempfile
from pathlib import Path

import psutil
from detectron2.data import build_detection_train_loader, get_detection_dataset_dicts
from detectron2.data.datasets import register_coco_instances
from workloads import WIDE, PixelFreeMapper

import d2dist


def total_pss() -> float:
    """Of all ranks and their workers, in MB."""
    gc.collect()
    d2dist.barrier()
    family = [psutil.Process(), *psutil.Process().children()]
    return d2dist.all_reduce(sum(each.memory_full_info().pss for each in family)) / 1e6


def measure(files: dict[str, Path], planned: bool, result: Path) -> None:
    load = d2dist.get_shared_dataset_dicts if planned else get_detection_dataset_dicts
    build = d2dist.build_train_loader if planned else build_detection_train_loader
    totals = []
    for name, file in files.items():  # the small one first, for the cost of everything else
        register_coco_instances(name, {}, str(file), "")
        batches = iter(
            build(load(name), mapper=PixelFreeMapper(WIDE), total_batch_size=8, num_workers=2)
        )
        for _ in itertools.islice(batches, 200):
            pass
        totals.append(total_pss())
        del batches
    if d2dist.get_rank() == 0:
        result.write_text(str(totals[1] - totals[0]))


def repeated(coco: dict, times: int) -> dict:
    span = max(each["id"] for each in coco["images"]) + 1
    images = [
        {**each, "id": each["id"] + span * n} for n in range(times) for each in coco["images"]
    ]
    annotations = [
        {**each, "image_id": each["image_id"] + span * n}
        for n in range(times)
        for each in coco["annotations"]
    ]
    return {
        **coco,
        "images": images,
        "annotations": [{**each, "id": n} for n, each in enumerate(annotations)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="a COCO annotation file")
    parser.add_argument("--images", type=int, default=24_000, help="repeat it up to this many")
    args = parser.parse_args()
    coco, found = json.loads(args.annotations.read_text()), []
    few = {**coco, "images": coco["images"][:50]}
    kept = {each["id"] for each in few["images"]}
    few["annotations"] = [each for each in coco["annotations"] if each["image_id"] in kept]
    with tempfile.TemporaryDirectory() as folder:
        files, result = (
            {name: Path(folder, name) for name in ("small", "large")},
            Path(folder, "result"),
        )
        files["small"].write_text(json.dumps(few))
        files["large"].write_text(
            json.dumps(repeated(coco, max(1, args.images // len(coco["images"]))))
        )
        for planned in (False, True):
            d2dist.launch(measure, 4, args=(files, planned, result), device="cpu")
            found.append(float(result.read_text()))
    print(f"stock {found[0]:.0f} MB, d2dist {found[1]:.0f} MB: {found[1] / found[0]:.2f}x")


if __name__ == "__main__":
    main()
