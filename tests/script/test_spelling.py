import pytest

from d2dist.script.spelling import YACS, Spelling, keys_of_heads


@pytest.mark.parametrize(
    ("text", "for_yacs"),
    [
        ("Give another train.output_dir.", "Give another OUTPUT_DIR."),
        ("with train.init_checkpoint=out/a.pth.", "with MODEL.WEIGHTS out/a.pth."),
        ("total_batch_size=5 is odd", "SOLVER.IMS_PER_BATCH 5 is odd"),
        ("with model.roi_heads.mask_in_features=null.", "with MODEL.MASK_ON False."),
        ("Set d2dist.step.trial=false.", None),
        ("/data/train.seed, train.seed/a and train.seed.json", None),
    ],
)
def test_a_message_names_the_keys_of_yacs(text, for_yacs):
    (spelling := Spelling()).keys = YACS
    assert spelling(text) == spelling(spelling(text)) == (for_yacs or text)


def test_a_default_trainer_is_told_of_its_attributes():
    (spelling := Spelling()).keys = YACS
    spelling.attributes = {"d2dist.checks.skip": "Mine.skip_checks"}
    once = spelling("Set d2dist.checks.skip=[classes], or raise d2dist.launch.timeout_s.")
    wanted = (
        "Set Mine.skip_checks = ['classes'], or raise d2dist.launch.timeout_s (with `d2dist run`)."
    )
    assert once == spelling(once) == wanted


def test_a_heads_key_is_found_by_its_size_and_its_name():
    values = {f"MODEL.{name}.NUM_CLASSES": 80 for name in ("ROI_HEADS", "RETINANET", "SparseRCNN")}
    heads = {"model.num_classes": 80, "model.other.num_classes": 5}
    assert list(
        keys_of_heads(heads, values | {"MODEL.META_ARCHITECTURE": "SparseRCNN"}).values()
    ) == [
        "MODEL.SparseRCNN.NUM_CLASSES",
        "the model's NUM_CLASSES",
    ]
