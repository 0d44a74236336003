import numpy as np
import pytest

from kernelbook.bench.timing import race


def test_a_wrong_contender_is_not_timed():
    with pytest.raises(ArithmeticError, match="fast is wrong"):
        race({"right": lambda: np.ones(2), "fast": lambda: np.zeros(2)}, np.ones(2), 1)
