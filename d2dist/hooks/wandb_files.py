"""Reads wandb's offline files, which alone show what a killed attempt had logged.

Such a file is a LevelDB log of protocol buffers. wandb has no public reader for it.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # a checksum, the length and the kind
_KINDS_THAT_END_A_RECORD = 1, 4


def last_offline_step(wandb_folder: Path, run_id: str) -> int:
    """The last step of that run in any attempt's file, or -1."""
    paths = wandb_folder.glob(f"offline-run-*/run-{run_id}.wandb")
    rows = (each for path in paths for each in records_in(path) if each.HasField("history"))
    return max((each.history.step.num for each in rows), default=-1)


def records_in(path: Path) -> Iterator[Any]:
    """The file's records, up to any that a kill has cut short."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data, place, chunks = path.read_bytes(), _FILE_HEADER_BYTES, b""
    while True:
        if (left := -place % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            place += left
        if (start := place + _CHUNK_HEADER.size) > len(data):
            return
        _, length, kind = _CHUNK_HEADER.unpack_from(data, place)
        if (place := start + length) > len(data):
            return
        chunks += data[start:place]
        if kind in _KINDS_THAT_END_A_RECORD:
            yield Record.FromString(chunks)
            chunks = b""
