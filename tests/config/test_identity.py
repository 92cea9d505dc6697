"""What makes two configs one experiment: the role of a key, and what its value holds."""

import json

import pytest
from detectron2.config import LazyConfig
from omegaconf import OmegaConf

from d2dist import config_values
from d2dist.config.changes import differences, from_before_0_4
from d2dist.config.roles import Role, role_of
from d2dist.config.secrets import without_text

TRAINING, SCORING, LOCATION, OPERATION = Role
ROLES = {
    LOCATION: "train.output_dir OUTPUT_DIR dataloader.evaluator.evaluators.0.output_dir",
    OPERATION: "dataloader.train.num_workers dataloader.test.day.num_workers train.eval_period "
    "train.checkpointer.max_to_keep train.wandb.params.name d2dist.resume.allow_changes "
    "SOLVER.CHECKPOINT_PERIOD TEST.EVAL_PERIOD",
    SCORING: "dataloader.test.mapper.x dataloader.evaluator.token model.max_detections_per_image "
    "model.roi_heads.box_predictor.test_score_thresh d2dist.eval.match_classes DATASETS.TEST "
    "MODEL.RPN.POST_NMS_TOPK_TEST INPUT.MIN_SIZE_TEST",
    TRAINING: "optimizer.lr train.seed train.max_iter model.zs_weight_path model.prompt_file "
    "model.cls_token model.num_workers model.test_time_training dataloader.unlabelled.x "
    "dataloader.train.dataset.test_fraction train.ddp.fp16_compression TEST.PRECISE_BN.ENABLED "
    "d2dist.step.micro_batch_size",
}


@pytest.mark.parametrize("role", Role)
def test_the_role_of_a_key(role):
    assert {key: role_of(key) for key in ROLES[role].split()} == dict.fromkeys(
        ROLES[role].split(), role
    )


def test_an_ignored_pattern_covers_the_keys_below_it():
    roles = [
        role_of(key, ["model.hub", "*.port"]) for key in ("model.hub.a", "model.hubs", "a.port")
    ]
    assert roles == [OPERATION, TRAINING, OPERATION]


def roles_of_changes(old, new):
    """They are the same beside a checkpoint, which holds digests."""
    found = [[c.role for c in differences(stored, new)] for stored in (old, without_text(old))]
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("from_the_environment", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "roles"),
    [
        ("a/words.txt", "copy/words.txt", [LOCATION]),
        ("a/words.txt", "b/words.txt", [TRAINING]),
        ("./a", "./copy", [LOCATION]),
        ("./a", "./b", [TRAINING]),
        ("a", "copy", [TRAINING]),
        ("timm/vit_base.mae", "timm/vit_base.dino", [TRAINING]),
        ("out/1/notes", "out/2/notes", [LOCATION]),
        ("a/words.txt", "a/words.txt", []),
    ],
)
def test_data_counts_by_its_contents(tmp_path, monkeypatch, from_the_environment, old, new, roles):
    def values(value, folder):
        monkeypatch.setenv("WORDS", value)
        model = {"words": "${oc.env:WORDS}" if from_the_environment else value}
        found = config_values(OmegaConf.create({"model": model, "train": {"output_dir": folder}}))
        return {"model.words": found["model.words"]}

    monkeypatch.chdir(tmp_path)
    for name, text in [("a", "cat"), ("copy", "cat"), ("b", "dog")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "words.txt").write_text(text)
    assert roles_of_changes(values(old, "out/1"), values(new, "out/2")) == roles


def test_an_edit_in_place_counts_for_a_file_and_not_for_a_directory(tmp_path):
    (file := tmp_path / "words.txt").write_text("cat")
    cfg = OmegaConf.create(
        {"model": {"file": str(file), "files": [str(file)], "cache": str(tmp_path)}}
    )
    before = config_values(cfg)
    file.write_text("horse")
    (tmp_path / "more").touch()
    assert [c.key for c in differences(before, config_values(cfg))] == ["model.file", "model.files"]


@pytest.mark.parametrize(
    ("text", "is_a_change"),
    [
        ("f = lambda name: X", True),
        ("S = X\nf = lambda name: S", True),
        ("S = {'a': X}\ndef share(name): return S[name]\nf = lambda name: share(name)", True),
        ("def make(s): return lambda name: s\nf = make(X)", True),
        ("def f(name, s=X): return s", True),
        ("f = [lambda: 1, lambda: 2][X - 1]", True),
        ("import functools\nf = functools.partial(max, key=lambda a: X)", True),
        ("class f:\n    def forward(self): return X", True),
        ("class F:\n    def __call__(self): return self.s\nf = F(); f.s = X", True),
        ("import torch\nf = torch.zeros(9999); f[5000] = X", True),
        ("W = X\nf = lambda xs: sum(W * x for x in xs)", True),
        ("import types\nW = types.SimpleNamespace(w=X)\nf = lambda: W.w", True),
        ("import torch\nW = torch.nn.LeakyReLU(X)\nf = lambda x: W(x)", True),
        ("W = X.5\nclass f:\n    @property\n    def weight(self): return W", True),
        ("f = [lambda x: x + 1, lambda x: x - 1][X - 1]", True),
        ("name = X\nf = lambda name: name", False),
        ("workers = X; f = lambda name: 1", False),
        ("def f(name):  # X\n    return 1", False),
    ],
)
def test_a_function_counts_by_its_source(tmp_path, text, is_a_change):
    def values(number):
        path = tmp_path / f"arm{number}.py"
        path.write_text("\n" * number + text.replace("X", str(number)) + "\nmodel = dict(f=f)")
        return config_values(LazyConfig.load(str(path)))

    assert roles_of_changes(values(1), values(2)) == [TRAINING] * is_a_change


def test_a_checkpoint_gets_numbers_and_no_text():
    values = {"a": "s3cr3t", "b": ["s3cr3t"], "c": {"object": "Client(s3cr3t)"}, "d": [1, 2.5]}
    assert "s3cr3t" not in json.dumps(stored := without_text(values))
    assert (stored["d"], differences(stored, values)) == ([1, 2.5], [])


def test_what_an_earlier_release_did_not_tell_apart_is_no_change():
    loader = "dataloader.train._target_"
    old = {"model.words": "/1/w", loader: {"object": "d2dist.build_train_loader"}, "model.x": 1}
    new = {"model.words": {"path": "/2/w", "contents": "file 1"}, loader: {"object": "stock"}}
    changes = differences(from_before_0_4(old | {"dataloader.train.seed": 5}), new)
    assert [change.key for change in changes] == ["model.x"]
