import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from detectron2.data.datasets import load_coco_json
from PIL import Image

from d2dist import D2DistError, build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.paths import problem_with_paths
from tests.conftest import needs_module
from tests.loader.batches import MAPPER, contents, ids, joined, take
from tests.loader.mappers import stock
from tests.runs import Run
from tests.support import json_lines

DAMAGE = {
    "it is missing": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "it is not an image": lambda path: path.write_text("<html>404</html>"),
    r"got \(9, 7\).*EXIF": lambda path: Image.new("RGB", (9, 7)).save(path),
}


def damaged(dicts, folder, problem):
    copy = Path(shutil.copy(dicts[3]["file_name"], folder / "bad.jpg"))
    DAMAGE[problem](copy)
    return [*dicts[:3], {**dicts[3], "file_name": str(copy)}, *dicts[4:]]


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_bad_image_is_named_with_its_rank_and_the_fix(dicts, tmp_path, problem):
    dataset = damaged(dicts, tmp_path, problem)
    with pytest.raises(D2DistError, match=f"^Rank 0 cannot use .*bad.jpg: .*{problem}.*max_bad"):
        contents(dataset, num_workers=2)
    with pytest.raises(D2DistError, match=f"Rank 0 cannot use .*bad.jpg: .*{problem}.*Repair"):
        contents(dataset, group_by="stock")


def test_it_is_replaced_the_same_way_on_any_ranks_and_counts_once(dicts, tmp_path, caplog):
    dataset, options = damaged(dicts, tmp_path, "truncated"), {"max_bad_samples": 1}
    options["window_steps"] = 1
    whole = joined([contents(dataset, **options)])
    assert (4 in ids(whole), caplog.text.count("bad.jpg")) == (False, 1)
    thirds = [contents(dataset, rank=n, world_size=3, num_workers=2, **options) for n in range(3)]
    assert joined(thirds) == whole


def test_only_the_files_own_fault_makes_a_bad_sample(dicts, tmp_path):
    cv2, dataset = needs_module("cv2"), damaged(dicts, tmp_path, "it is not an image")
    with pytest.raises(D2DistError, match=r"bad\.jpg: it is not an image"):
        contents(dataset, mapper=lambda each: cv2.imread(each["file_name"]).size and MAPPER(each))
    for error in (KeyError("boxes"), ConnectionResetError(), OSError(5, "I/O error")):

        def failing(_, error=error):
            raise error

        with pytest.raises(type(error)):
            contents(dicts, mapper=failing, max_bad_samples=99)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_count_is_shared_by_the_ranks_and_survives_a_resume(
    tmp_path, datasets, uninterrupted, ranks
):
    run = Run(tmp_path / "run", datasets=shutil.copytree(datasets, tmp_path / "data"))
    steps = uninterrupted.global_batches()
    # The last three are in one step, so three ranks each see fewer than the limit.
    names = [f"{n:06d}.jpg" for n, _ in [steps[1][0], *steps[4][::2]]]
    for name in names:
        (run.datasets / "tiny" / name).unlink()

    def start(limit, evaluates=False, faults=None):
        words = f"--num-gpus={ranks}", "--resume", f"d2dist.data.max_bad_samples={limit}"
        words += () if evaluates else ("dataloader.evaluator=None",)
        return run.start(*words, "d2dist.sampler.window_steps=1", "train.max_iter=9", faults=faults)

    start(3, faults={"step 2": (0, "SIGUSR1")}).fails(names[0], "Stopping after iteration 2")
    assert "Traceback" not in start(3).fails("are used up").output
    assert run.checkpoints()[-1] == "model_0000003"
    start(4, evaluates=True).fails("Repair that, or remove it")  # an evaluation replaces none
    start(4).succeeds()
    assert run.steps() == list(range(9))
    lines = json_lines(run.folder / "bad_samples.jsonl")
    assert sorted(Path(each["name"]).name for each in lines) == sorted(names)


@pytest.mark.long
def test_ranks_whose_plans_drift_apart_stop_before_they_save(run):
    words = "--num-gpus=2", "train.checkpointer.period=1", "d2dist.sampler.window_steps=1"
    command = run.use("drifting_config.py").start(*words)
    command.fails("Ranks 0 and 1 planned different batches for iteration")
    assert f"model_{run.steps()[-1]:07d}" not in run.checkpoints()


@pytest.mark.parametrize(
    ("contents", "place"),
    [(b'{"images": [\n{"id": 1},]}', "line 2 column"), (b'{"a": "\xff"}', "position 7")],
)
def test_an_annotation_file_that_does_not_parse_is_named(tmp_path, contents, place):
    (path := tmp_path / "train.json").write_bytes(contents)
    for load in (lambda: load_coco_json(str(path), ""), lambda p=path: json.loads(p.read_text())):
        with pytest.raises(D2DistError, match=f"{path} does not parse.*{place}") as caught:  # noqa: SIM117
            with dataset_errors_explained():
                load()
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("spell", "cause"),
    [
        (lambda name: name.replace("/tiny/", "/tiny\\"), "Windows separators"),
        (lambda name: name.replace("/tiny/", "/tiny/tiny/"), "does, so the image root is wrong"),
        (lambda name: name.replace("/tiny/", "/tinny/"), "holds no tinny"),
    ],
)
def test_paths_of_which_none_exists_get_a_warning(dicts, caplog, spell, cause):
    moved = [{**each, "file_name": spell(each["file_name"])} for each in dicts]
    build_train_loader(moved, mapper=stock(), total_batch_size=2)
    (line,) = caplog.messages
    assert cause in line
    assert problem_with_paths([dicts[0], *moved]) is None


@pytest.mark.parametrize(("kept", "warnings"), [(4, 1), (38, 0)])
def test_a_mapper_that_skips_much_gets_one_warning(dicts, caplog, kept, warnings):
    def mapper(record):
        return record if record["image_id"] <= kept else None

    take(build_train_loader(dicts, mapper=mapper, total_batch_size=4, num_workers=2), 60)
    assert caplog.text.count("returned None") == warnings


@pytest.mark.parametrize("kind", ["truncated npy", "missing key"])
def test_other_kinds_of_file_count_by_sample_and_a_lower_limit_is_refused(tmp_path, kind):
    for name in ("good.npy", "bad.npy"):
        np.save(tmp_path / name, np.zeros(999))
    os.truncate(tmp_path / "bad.npy", 500)
    names = [str(tmp_path / ("bad.npy" if n < 2 else "good.npy")) for n in range(8)]
    read = np.load if kind == "truncated npy" else {names[-1]: np.zeros(1)}.__getitem__

    def build(limit):
        return build_train_loader(
            [{"file_name": name, "height": 9, "width": 9} for name in names],
            mapper=lambda record: {"size": read(record["file_name"]).size},
            **{"total_batch_size": 8, "num_workers": 2, "seed": 0, "max_bad_samples": limit},
        )

    loader = build(2)
    assert len(take(loader, 3)) == 3
    (stricter := build(0)).load_state_dict(loader.state_dict())
    for refusing in (build(1), stricter):
        with pytest.raises(D2DistError, match=r"bad\.npy.*max_bad_samples"):
            take(refusing, 1)
