import re

import pytest

from tests.support import PYTHON, ROOT, Command, Script


@pytest.mark.long
def test_a_sound_launch(cluster, tmp_path):
    doctor = [PYTHON, "-m", "d2dist", "doctor", f"train.output_dir={tmp_path}/new"]
    output = cluster.run("srun", "-N2", "-n3", *doctor).succeeds().output
    assert re.search(r"n1 +0-1 +cpu", output)
    for group, ranks in [("all", 3), ("comm.all_gather", 3), ("node", 2)]:
        assert re.search(rf"\n{group} +gloo +{ranks} +[\d.]+ +[\d.]+\n", output), output
    assert "No problems found" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_folder_or_a_version_that_differs_between_nodes(cluster, tmp_path):
    # n2 gets an empty filesystem over the folder, and another version.
    code = "import d2dist.cli as c; import d2dist as d; d.__version__ = '9'; exit(c.main())"
    hide = f'mount -t tmpfs none {tmp_path} && exec "$0" -c "{code}" "$@"'
    words = ["doctor", f"train.output_dir={tmp_path}"]
    odd = ["unshare", "-rm", "bash", "-c", hide, PYTHON, *words]
    command = cluster.run("srun", "-n1", PYTHON, "-m", "d2dist", *words, ":", "-n1", *odd)
    command.fails(f"n2 cannot see {tmp_path}", "9 on n2. Use one environment", "2 problems found")


def test_on_this_machine(tmp_path):
    def doctor(folder):
        words = ["doctor", "--num-gpus=2", f"train.output_dir={folder}"]
        return Script(PYTHON, ROOT / "d2dist" / "__main__.py", *words)

    assert "devices: cpu on ranks 0-1" in doctor(tmp_path).succeeds().output
    (tmp_path / "file").touch()
    doctor(tmp_path / "file" / "output").fails("1 problem found", "cannot write to")


def test_help_and_version_import_no_torch():
    for flag, phrase in [("--help", "doctor"), ("--version", "d2dist 0.")]:
        assert phrase in Command(PYTHON, "-S", "-m", "d2dist", flag).succeeds().output
