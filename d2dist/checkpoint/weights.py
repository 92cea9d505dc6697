"""Loads a model's weights from the files that other tools write, and says how well they fit."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from d2dist import d2compat
from d2dist.errors import CheckpointError, D2DistError
from d2dist.output_dir.filesystem import os_error_behind, reading

# torch's wrappers put these into a key, at any depth.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

Weights = Mapping[str, Any]


@dataclass(frozen=True)
class Fit:
    path: str
    filled: list[str]  # the model's parameters. A buffer may be filled by default
    unfilled: list[str]
    misshapen: list[str]
    unused: list[str]  # the file's keys
    share: float  # of the numbers in the model's parameters
    renaming: str  # a clause that says how the keys were read
    rest: dict[str, Any]  # the file's entries that nothing has taken

    def without_the_rest(self) -> "Fit":
        """For keeping, since `rest` may hold another run's optimizer."""
        return replace(self, rest={})


def load_weights(checkpointer: Any, path: str, shown_as: str = "", **options: Any) -> Fit:
    """Call a `DetectionCheckpointer`'s `load`, on a file that it may not read by itself."""
    model, renaming, shown = checkpointer.model, "", shown_as or path

    def read(stocks: Callable[[str], dict], file: str) -> dict[str, Any]:
        nonlocal renaming
        contents = _read(stocks, file, shown)
        if not contents.get("matching_heuristics"):  # then stock matches the names
            contents["model"], renaming = _renamed(contents["model"], model.state_dict(), shown)
        return contents

    with d2compat.loading_weights_through(checkpointer, read) as keys:
        rest = reading(shown, partial(d2compat.load_anew, checkpointer, path, **options))
    sizes = {name: _size_of(parameter) for name, parameter in model.named_parameters()}
    lacking = {*keys.missing, *keys.misshapen}
    filled, unfilled = [n for n in sizes if n not in lacking], [n for n in sizes if n in lacking]
    share = sum(map(sizes.__getitem__, filled)) / max(1, sum(sizes.values()))
    return Fit(shown, filled, unfilled, keys.misshapen, keys.unused, share, renaming, rest)


def is_safetensors(path: Any) -> bool:
    """Whether the file starts as that format does: with a length, and then a JSON object."""
    with open(path, "rb") as file:
        start = file.read(9)
    return start[4:] == b"\0\0\0\0{"


def _read(stocks: Callable[[str], dict], file: str, shown: str) -> dict[str, Any]:
    try:
        if is_safetensors(file):
            from safetensors.torch import load_file

            return {"model": load_file(file)}
        contents = stocks(file)
        if not isinstance(contents["model"], Mapping):
            raise TypeError(f"it holds a {type(contents['model']).__name__}")
        return contents
    except ModuleNotFoundError as error:
        raise CheckpointError(f"Reading {shown} needs {error.name}. Install it.") from None
    except Exception as error:
        if isinstance(error, D2DistError) or os_error_behind(error):
            raise
        if isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{shown} holds more than plain weights, or is damaged, and loading it could run "
                f"code: {error}\nIf you trust {shown}, load it yourself, and save its state_dict "
                f"alone with torch.save."
            ) from None
        raise CheckpointError(
            f"{shown} is no file of weights, or is damaged ({type(error).__name__}: {error}). "
            f"Give a state_dict that torch.save or safetensors has written, or a .pkl file of "
            f"detectron2's."
        ) from None


def _renamed(saved: Weights, own: Weights, path: str) -> tuple[Weights, str]:
    """The tensors under the model's names, and a clause that says what was changed."""
    if isinstance(saved.get("state_dict"), Mapping):
        saved = saved["state_dict"]
    tensors = dict(_flattened(saved))
    if tensors.keys() == saved.keys() and tensors.keys() <= own.keys():
        return saved, ""
    names = {_unwrapped(key): key for key in own}
    tensors = {_unwrapped(key): tensor for key, tensor in tensors.items()}
    taken, added = _prefixes(tensors, {name: own[key] for name, key in names.items()}, path)
    moved = {
        added + key.removeprefix(taken) if key.startswith(taken) else key: tensor
        for key, tensor in sorted(tensors.items(), key=lambda entry: entry[0].startswith(taken))
    }
    renamed = {names.get(key, key): tensor for key, tensor in moved.items()}
    stock_reads_it = taken == "module." and all(str(key).startswith(taken) for key in saved)
    if renamed.keys() == saved.keys() or (stock_reads_it and tensors.keys() == saved.keys()):
        return saved, ""  # which holds its modules' versions too
    return renamed, f", from behind {taken!r}" * bool(taken) + f", into {added!r}" * bool(added)


def _prefixes(saved: Weights, own: Weights, path: str) -> tuple[str, str]:
    """The prefix to take from the file's keys, or the one to add, for most of them to fit.

    Both are empty if the keys fit half as well without, or if half of them fit under no prefix.
    """

    def fits(key: str, name: str) -> bool:
        if key not in saved or name not in own:
            return False
        is_lazy = isinstance(own[name], nn.UninitializedParameter | nn.UninitializedBuffer)
        return is_lazy or tuple(saved[key].shape) == getattr(own[name], "shape", None)

    votes = Counter((p, "") for key in saved for p, rest in _splits(key) if fits(key, rest))
    votes.update(("", p) for name in own for p, rest in _splits(name) if p and fits(rest, name))
    if votes[("", "")] and 2 * votes[("", "")] >= max(votes.values()):
        return "", ""
    under = Counter(prefix for key in saved for prefix, _ in _splits(key))
    likely = {pair: count for pair, count in votes.items() if 2 * count >= under[pair[0]]}
    best = [pair for pair, count in likely.items() if count == max(likely.values())]
    if len(best) > 1:
        first, second = (repr(taken or added) for taken, added in best[:2])
        raise CheckpointError(
            f"{path} fits the model equally well with the prefix {first} and with {second}. Save "
            f"the weights that you mean under the model's own names, with torch.save."
        )
    return best[0] if best else ("", "")


def _splits(key: str) -> Iterator[tuple[str, str]]:
    starts = [0, *(place + 1 for place, letter in enumerate(key) if letter == ".")]
    return ((key[:start], key[start:]) for start in starts)


def _flattened(saved: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in saved.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield f"{prefix}{key}", value


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _size_of(parameter: nn.Parameter) -> int:
    return 0 if isinstance(parameter, nn.UninitializedParameter) else parameter.numel()
