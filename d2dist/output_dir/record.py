"""d2dist_run.json: which experiment a folder holds, and who trained it with what. No torch."""

import contextlib
import json
import secrets
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from d2dist.errors import CheckpointError
from d2dist.output_dir.filesystem import retrying, write_atomically
from d2dist.output_dir.previous import Move

NAME = "d2dist_run.json"
VERSION = 2
FILES_OF_VERSION_1 = "d2dist_config.json", "d2dist_wandb.json"


@dataclass
class Command:
    """A command line that trains a run. One job may hold several, and a requeue restarts each."""

    job: str | None  # the SLURM job's name
    restart: int  # the job's restart count when this command last started
    words: str | None  # a digest of the command line. None stands for any command of the job
    folder: str | None  # an absolute path, or None while the config has not been read
    values_digest: str | None = None  # of the config's values that tell it from another stage
    config_files: dict[str, str] | None = None  # their texts when it first started, by path
    # Until it finishes: the config's `values` at that time, and the number of `ranks`.
    start: dict[str, Any] | None = None
    untrained_config: dict[str, Any] | None = None  # its values, until it has trained a step
    saved_at: int = -1  # the restart count when it last added a checkpoint
    is_finished: bool = False
    began: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: secrets.token_hex(4))


@dataclass
class Record:
    """Only `RunFolder` writes this, and only while it holds the folder's lock."""

    began: float | None = None
    commands: list[Command] = field(default_factory=list)  # the last one trained most recently
    former_commands: list[Command] = field(default_factory=list)  # of the folder's earlier runs
    config: dict[str, Any] | None = None  # the values with which the latest step was trained
    commit: str | None = None
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # each `path` and `digest`
    code_changes: list[dict[str, Any]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # all that d2dist has written for this run
    checkpoints: list[str] = field(default_factory=list)  # those to resume from, oldest first
    resumed_from: str | None = None  # a checkpoint that another program wrote
    wandb: dict[str, Any] | None = None  # the run's `id` there, and the last iteration `sent`
    moving: Move | None = None  # the earlier run's files, until they are all in previous-N/
    is_damaged: bool = False  # the stored record cannot be read, and this one stands in for it

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path = folder / NAME
        try:
            stored = json.loads(retrying(path, path.read_bytes))
            if (version := stored.pop("version")) <= VERSION:
                return _from_version_1(stored, folder) if version == 1 else _parsed(stored)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls(is_damaged=True)
        raise CheckpointError(
            f"{path} has format version {version}, and this d2dist reads up to {VERSION}. "
            f"Upgrade d2dist."
        )

    def write(self, folder: Path) -> None:
        stored = {"version": VERSION, **asdict(self)}
        del stored["is_damaged"]
        write_atomically(folder / NAME, json.dumps(stored, indent=1).encode())


def _parsed(stored: dict[str, Any]) -> Record:
    for key in ("commands", "former_commands"):
        stored[key] = [Command(**each) for each in stored[key]]
    stored["moving"] = stored["moving"] and Move(**stored["moving"])
    return Record(**stored)


def _from_version_1(stored: dict[str, Any], folder: Path) -> Record:
    """Version 1 knew jobs and no commands, listed only checkpoints, and had wandb's state apart."""

    def commands_of(jobs: list[str]) -> list[Command]:
        return [Command(job, 0, None, None, id=job, began=0) for job in jobs]

    record = Record(
        commands=commands_of(stored["jobs"]),
        former_commands=commands_of(stored.get("former_jobs", [])),
        files=[*stored["checkpoints"], "model_best.pth", "config.yaml", "config.yaml.pkl"],
        checkpoints=stored["checkpoints"],
    )
    with contextlib.suppress(OSError, ValueError, KeyError):
        wandb = json.loads((folder / "d2dist_wandb.json").read_bytes())
        record.wandb = {"id": wandb["id"], "sent": wandb["sent"]}
    return record
