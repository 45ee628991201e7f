import pytest

from tests.programs import fuzz, fuzz_python


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.long
def test_random_program(seed):
    fuzz.check_program(seed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.long
def test_random_python_on_sizes(seed):
    fuzz_python.check_program(seed, export=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_random_sizes_from_data(seed):
    fuzz.check_counts(seed)
