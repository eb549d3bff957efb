"""A short seeded run of each fuzz target, and the regression inputs from longer runs."""

import random
import tarfile

import pytest

from tests.support import fuzzing
from tests.support.environment import DATA


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset, is_substitution = rng.randrange(len(data)), rng.random() < 0.9
        if is_substitution:
            data[offset] = rng.choice([0, 1, 2, 127, 255, data[offset] ^ 1 << rng.randrange(8)])
        else:
            data[offset : offset + rng.randrange(9)] = rng.randbytes(rng.randrange(1, 9))
    return bytes(data)


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_mutated_input_loads_or_fails_validation(target, guard_pages):
    rng = random.Random(target)
    for _ in range(300):
        fuzzing.TARGETS[target](mutate_bytes(rng.choice(fuzzing.get_seeds(target)), rng))


def test_regression_input_loads_or_fails_validation(guard_pages):
    with tarfile.open(DATA / "findings.tar.xz") as archive:
        for entry in archive:
            fuzzing.TARGETS[entry.name.rpartition(".")[0]](archive.extractfile(entry).read())
