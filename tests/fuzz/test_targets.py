"""The fuzzer's targets on seeded random bytes, so that they keep working without atheris."""

import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_random_bytes_break_no_rule(target):
    for seed in range(2000):
        data = random.Random(seed).randbytes(seed % 600)
        try:
            TARGETS[target](data)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
