import pytest

from tests import fuzz


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    fuzz.check_program(seed)
