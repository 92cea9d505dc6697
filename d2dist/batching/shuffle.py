"""Randomness without state: every value is a hash of a key and a position.

Any position can be read directly, which is what lets a run start at any step. Nothing here
depends on NumPy's generators, whose streams may change between releases.
"""

import hashlib

import numpy as np

_FEISTEL_ROUNDS = 6


def derive(seed: int, purpose: str, *counters: int) -> int:
    """A 64-bit key, distinct for distinct arguments. Changing a `purpose` changes every plan."""
    text = "/".join([str(int(seed)), purpose, *(str(int(counter)) for counter in counters)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def scramble(key: int, positions: np.ndarray) -> np.ndarray:
    """64 random bits for each position: the SplitMix64 stream that starts at `key`."""
    bits = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permute(key: int, positions: np.ndarray, size: int) -> np.ndarray:
    """The values at `positions` of a random permutation of `range(size)`, which is never stored.

    A Feistel network permutes the next power of four. Values that land beyond `size` go through
    it again until they are inside, which keeps the map one-to-one.
    """
    if size <= 256:  # a network on so few bits is visibly biased, and a table costs nothing
        return permutation(key, size)[positions]
    half = np.uint64((int(size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    keys = [derive(key, "round", number) for number in range(_FEISTEL_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (scramble(round_key, right) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def permutation(key: int, size: int) -> np.ndarray:
    """A random permutation of `range(size)`, stored in full."""
    return np.argsort(scramble(key, np.arange(size)))
