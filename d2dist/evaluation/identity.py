"""What makes two tests the same: their images, labels, settings and code, wherever they lie."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog

from d2dist.config.changes import A_FILE, IN_THE_OUTPUT_DIR, Values
from d2dist.config.contents import contents_at
from d2dist.config.roles import IGNORE, Role, role_of
from d2dist.config.secrets import concealed
from d2dist.loader.catalog import collector_paused
from d2dist.loader.sizes import survey
from d2dist.output_dir.scores import Test
from d2dist.user_code import digest

_IMAGES_READ = 32  # an even sample. The others count by their names, sizes and labels
_LEVELS = 3  # of folders above an image, one of which a config may name as its root
_FILES_OF_A_RECORD = "file_name", "sem_seg_file_name", "pan_seg_file_name"


def digest_of(*parts: Any) -> str:
    return digest(json.dumps(parts, sort_keys=True, default=str).encode())


@collector_paused()
def identify(records: Sequence[dict] | None, datasets: Sequence[str], settings: Values) -> str:
    """A test's id. Without `records`, as for a loader of the user's own, the rest must do."""
    sample = records[:: len(records) // _IMAGES_READ + 1] if records else []
    files = [str(record[key]) for record in sample for key in _FILES_OF_A_RECORD if key in record]
    data: list[Any] = [contents_at(file) for file in files]
    if records:
        found = survey(records)
        data += [found.digest, found.annotations, [record.get("image_id") for record in records]]
    for metadata in map(MetadataCatalog.get, dict.fromkeys(datasets)):
        data += [contents_at(str(metadata.get(key))) for key in ("json_file", "panoptic_json")]
        data += [metadata.get("thing_classes"), metadata.get("stuff_classes")]
    # The records stand for the names and the folders that lead to them.
    folders = {parent for file in files[:1] for parent in Path(file).absolute().parents[:_LEVELS]}
    has_folders = any(isinstance(v, dict) and "contents" in v for v in settings.values())
    covered = [*datasets, *(contents_at(str(folder)) for folder in folders if has_folders)]
    held = {key: held_by(key, value, covered if records else []) for key, value in settings.items()}
    return digest_of(data, held)


def scoring_keys(config: Values) -> Values:
    return {k: v for k, v in config.items() if role_of(k, config.get(IGNORE) or ()) is Role.SCORING}


def describe_by_config(config: Values) -> Test:
    """The test of a script's own evaluation, of which only the config's keys of scoring tell."""
    own = scoring_keys(config)
    names = own.get("DATASETS.TEST") or own.get("dataloader.test.dataset.names")
    name = "+".join(map(str, names)) if isinstance(names, list) else names
    return Test(name=name if isinstance(name, str) else "test", id=identify(None, [], own))


def held_by(key: str, value: Any, covered: Sequence[str | None] = ()) -> Any:
    """What counts of a config's value. Any directory but the data's counts by its path."""
    if not isinstance(value, dict):
        return None if value in covered else value
    contents = value.get("contents", "")
    if contents.startswith((A_FILE, IN_THE_OUTPUT_DIR)):
        return contents
    return None if contents in covered else [concealed(key, value)["digest"], value.get("source")]
