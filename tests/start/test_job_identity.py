"""A job is more than its id, which a rebuilt or a second cluster gives out again."""

import pytest

from d2dist.cluster.job import Job, JobAttempt
from d2dist.output_dir import job_notes
from d2dist.output_dir.record import Command, Record
from d2dist.start.history import History


def attempt(restart, submitted=None, submitter=None):
    return JobAttempt("/7", restart, submitter, submitted)


@pytest.mark.parametrize(
    ("earlier", "now", "between", "is_the_same_job"),
    [
        (attempt(0, 100), attempt(0, 100), [], True),
        (attempt(0, 100), attempt(0, 200), [], False),
        (attempt(0, 100), attempt(1, 300), [], True),
        (attempt(0, 100), attempt(1, 300), [attempt(0, 200)], False),
        (attempt(2, 100), attempt(3, 300), [attempt(0, 200)], False),
        (attempt(2), attempt(1), [], False),
        (attempt(0), attempt(1, 300, "ann"), [attempt(0, 200)], True),
        (attempt(0, 100, "ann"), attempt(1, 300, "bob"), [], False),
    ],
)
def test_which_attempts_are_of_one_job(earlier, now, between, is_the_same_job):
    assert earlier.is_among(now, between) is is_the_same_job


def job(restart, started):
    return Job("7", "/7", "/7", restart, started)


@pytest.fixture(autouse=True)
def _no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


def test_an_earlier_jobs_run_in_another_folder_is_not_this_ones(tmp_path):
    for name, own in [("old", job(0, 100)), ("new", job(0, 200))]:
        (tmp_path / name).mkdir()
        Record(commands=[command := Command(own.attempt)]).write(tmp_path / name)
        job_notes.note_command(own, tmp_path / name, command.id)
    assert [run.folder.name for run in History.read(job(1, 300), tmp_path / "old").runs] == ["new"]


def test_only_attempts_in_a_row_that_saved_nothing_count_as_stalled():
    assert [job_notes.count_stalled_attempts(job(n, 100 + n)) for n in (0, 1)] == [1, 2]
    job_notes.note_progress(job(2, 102))
    assert [job_notes.count_stalled_attempts(job(n, 100 + n)) for n in (2, 3)] == [0, 1]
    assert job_notes.count_stalled_attempts(job(0, 900)) == 1


def test_notes_go_home_if_their_usual_place_cannot_be_entered(tmp_path, monkeypatch):
    (tmp_path / ".d2dist-jobs").symlink_to(".d2dist-jobs")  # which keeps root out too
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("SLURM_SUBMIT_DIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(home))
    job_notes.note_command(job(0, 100), tmp_path / "out", "id")
    assert [note.folder for note in job_notes.read(job(1, 200))] == [str(tmp_path / "out")]
