"""d2dist_run.json: which experiment a folder holds, and who trained it with what. No torch."""

import contextlib
import json
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from d2dist.cluster.job import JobAttempt
from d2dist.config.changes import Values, from_before_0_4
from d2dist.errors import CheckpointError
from d2dist.output_dir.filesystem import retrying, write_atomically
from d2dist.output_dir.previous import Move
from d2dist.user_code import digest

NAME = "d2dist_run.json"
VERSION = 3
FILES_OF_VERSION_1 = "d2dist_config.json", "d2dist_wandb.json"


@dataclass
class Command:
    """A command line that has trained the run. What is not known is None."""

    job: JobAttempt | None = None  # the attempt in which it last trained
    config_file: str | None = None  # an absolute path. None for a script of the user's
    overrides: list[str] | None = None  # or a script's whole command line
    script: list[str] | None = None  # the words that run its script, from an absolute path
    directory: str | None = None  # the working directory
    environment: str | None = None  # a digest of the variables that its config has read
    config: Values | None = None
    seed_keys: list[str] = field(default_factory=list)  # those that refer to `train.seed`
    ranks: int | None = None
    # The `path`, `digest` and `module` of each of the user's files, and the folder of their copies.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    code: str | None = None
    has_saved: bool = False
    is_finished: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(4))

    def edited_since(self, earlier: "Command") -> list[str]:
        """The names of the files that both commands ran, and that differ."""
        both = sorted(self.sources.keys() & earlier.sources.keys())
        return [n for n in both if self.sources[n]["digest"] != earlier.sources[n]["digest"]]


@dataclass
class Record:
    """Only `RunFolder` writes this, and only while it holds the folder's lock."""

    began: float | None = None
    owner: str | None = None  # a random name of the process that began to train here last
    commands: list[Command] = field(default_factory=list)  # the last one trained most recently
    commit: str | None = None
    code_changes: list[dict[str, Any]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # all that d2dist has written for this run
    checkpoints: list[str] = field(default_factory=list)  # those to resume from, oldest first
    provisional: str | None = None  # the one among them that the next one replaces
    resumed_from: str | None = None  # a checkpoint that another program wrote
    wandb: dict[str, Any] | None = None  # the run's `id` there, and the last iteration `sent`
    moving: Move | None = None  # the earlier run's files, until they are all in previous-N/
    is_damaged: bool = False  # the stored record cannot be read, and this one stands in for it

    @property
    def latest(self) -> Command:
        """The command that trained the latest step, or an empty one."""
        return self.commands[-1] if self.commands else Command()

    def command(self, id_: str | None) -> Command | None:
        return next((command for command in self.commands if command.id == id_), None)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path = folder / NAME
        try:
            stored = json.loads(retrying(path, path.read_bytes))
            if (version := stored.pop("version")) == 1:
                return _from_version_1(stored, folder)
            if version <= VERSION:
                return _parsed(_from_version_2(stored) if version == 2 else stored)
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
    stored["commands"] = [
        Command(**command | {"job": command["job"] and JobAttempt(**command["job"])})
        for command in stored["commands"]
    ]
    stored["moving"] = stored["moving"] and Move(**stored["moving"])
    return Record(**stored)


def _from_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had the texts of a config's files, no copy of a module, and no overrides."""
    config, sources, commands = stored.pop("config"), stored.pop("sources"), []
    del stored["former_commands"]  # each previous-N/ has its own record
    for old in stored["commands"]:
        is_latest, texts = old is stored["commands"][-1], old["config_files"] or {}
        own = {entry["path"]: (name, entry) for name, entry in sources.items() if is_latest}
        for path, text in texts.items():
            name, _ = own.get(path, (path.lstrip("/"), None))
            own[path] = name, {"path": path, "digest": digest(text.encode()), "text": text}
        commands.append(
            {
                "job": old["job"] and {"name": old["job"], "restart": old["restart"]},
                "config_file": next(iter(texts), None),
                "config": from_before_0_4(old["untrained_config"] or config) if is_latest else None,
                "ranks": (old["start"] or {}).get("ranks"),
                "sources": dict(own.values()),
                "has_saved": old["saved_at"] >= 0,
                "is_finished": old["is_finished"],
                "id": old["id"],
            }
        )
    return stored | {"commands": commands}


def _from_version_1(stored: dict[str, Any], folder: Path) -> Record:
    """Version 1 knew jobs and no commands, listed only checkpoints, and had wandb's state apart."""
    record = Record(
        commands=[Command(JobAttempt(job, 0), id=job) for job in stored["jobs"]],
        files=[*stored["checkpoints"], "model_best.pth", "config.yaml", "config.yaml.pkl"],
        checkpoints=stored["checkpoints"],
    )
    with contextlib.suppress(OSError, ValueError, KeyError):
        wandb = json.loads((folder / "d2dist_wandb.json").read_bytes())
        record.wandb = {"id": wandb["id"], "sent": wandb["sent"]}
    return record
