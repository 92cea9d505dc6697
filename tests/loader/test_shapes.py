import functools

import detectron2.data.transforms as T
import numpy as np
import pytest
from detectron2.data import build_detection_train_loader
from detectron2.utils.env import seed_all_rng

from d2dist import DryRun, build_train_loader
from d2dist.batching.cost import Padding, useful_share
from tests.loader.batches import shapes, take
from tests.loader.mappers import MAPPERS, Custom, Tint, resize, stock


def ks_distance(first, second):
    points = np.concatenate([first, second])
    a, b = (np.searchsorted(np.sort(x), points, "right") / len(x) for x in (first, second))
    return np.abs(a - b).max()


@pytest.mark.parametrize("name", MAPPERS)
def test_planned_shapes_are_the_real_ones(dicts, name, caplog):
    loader = build_train_loader(dicts, mapper=MAPPERS[name](), total_batch_size=4, seed=1)
    planned = [batch.sort_keys[0].tolist() for batch in take(loader.plan(), 15)]
    assert shapes(take(loader, 15)).tolist() == planned
    assert "WARNING" not in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("name", MAPPERS)
def test_planned_shapes_come_in_the_stock_distribution(dicts, name, caplog):
    mapper, arguments = MAPPERS[name](), {"total_batch_size": 4}
    options = {"seed": 0, "size_divisibility": 4, "window_steps": 2000}
    loader = build_train_loader(dicts, mapper=mapper, **options, **arguments)
    planned = take(loader, 200)
    assert shapes(planned).tolist() == [
        batch.sort_keys[0].tolist() for batch in take(loader.plan(), 200)
    ]
    assert caplog.text.count("WARNING") == caplog.text.count("points of AP") == 1

    seed_all_rng(0)
    usual = take(build_detection_train_loader(dicts, mapper=mapper, **arguments), 200)

    def features(batches):  # a flip or a crop's offset moves the image's centre of mass
        images = [sample["image"].float().mean(0) for batch in batches for sample in batch]
        return np.array(
            [(*x.shape, x[:, :8].mean() - x[:, -8:].mean(), x[:8].mean()) for x in images]
        ).T

    for ours, theirs in zip(features(planned), features(usual), strict=True):
        assert ks_distance(ours, theirs) < 0.1  # p = 0.001 for 800 each
    costs = Padding(4).pixels(np.array([batch.sort_keys[0] for batch in take(loader.plan(), 1500)]))
    # Within a window of 10 steps, a perfect shuffle gives -0.1.
    assert np.ptp(costs) == 0 or abs(np.corrcoef(costs[:-1], costs[1:])[0, 1]) < 0.17


@pytest.mark.long
def test_one_image_keeps_its_own_scales_and_flips(dicts):
    loader = build_train_loader(
        dicts[:4], mapper=stock(resize(40, 60), T.RandomFlip()), total_batch_size=2, seed=0
    )
    images = [d["image"] for batch in take(loader, 800) for d in batch if d["image_id"] == 1]
    _, counts = np.unique([hash(image.numpy().tobytes()) for image in images], return_counts=True)
    assert len(counts) == 4
    assert counts.min() > 75


def test_colour_augmentations_never_get_a_full_image():
    seen = []

    class Spy(Tint):
        def apply_image(self, image):
            seen.append(image.size)
            return super().apply_image(image)

    dry_run = DryRun([T.RandomApply(Spy(), 1.0), T.Resize((5, 6))])
    seen.clear()
    assert dry_run(4000, 3000) == (5, 6)
    assert seen == [8 * 8 * 3]


@pytest.mark.long
def test_an_opaque_mapper_is_reported_once_and_its_window_beats_stock(dicts, caplog):
    mapper = Custom(lambda _: [resize()])
    shares = [
        useful_share(
            shapes(take(build(dicts, mapper=mapper, total_batch_size=4), 400))[:, None], Padding(1)
        )
        for build in (
            functools.partial(build_train_loader, window_steps=10),
            build_detection_train_loader,
        )
    ]
    assert caplog.text.count("cannot be planned") == 1
    assert shares[0] > shares[1]


def test_a_content_dependent_crop_is_reported(dicts, caplog):
    mapper = stock(T.RandomCrop_CategoryAreaConstraint("relative_range", (0.5, 0.5), 0.7))
    build_train_loader(dicts, mapper=mapper, total_batch_size=4)
    assert "needs more than the image's size" in caplog.text


def test_a_wrong_plan_is_reported_once_and_changes_no_image(dicts, caplog):
    mapper = stock(T.Resize((20, 30)))
    mapper.output_shape = lambda height, width: (height, width)
    batches = take(build_train_loader(dicts, mapper=mapper, total_batch_size=4, num_workers=2), 9)
    assert (shapes(batches) == (20, 30)).all()
    assert caplog.text.count("differ from the planned ones") == 1


def test_a_rare_branch_that_needs_pixels_does_not_end_the_run(dicts):
    class NeedsPixels(T.Augmentation):
        def get_transform(self, image):
            assert image.std() > 0
            return T.NoOpTransform()

    mapper = stock(T.RandomApply(NeedsPixels(), 0.002), resize())
    loader = build_train_loader(dicts, mapper=mapper, total_batch_size=8, seed=0)
    assert loader.knows_shapes
    assert len(take(loader.plan(), 400)) == 400  # about 6 of these draws take that branch
