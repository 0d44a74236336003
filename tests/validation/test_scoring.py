import numpy as np
import pytest

from kernelbook.fit.validation.scoring import left_out_line


def test_the_naive_line_leaves_each_row_out():
    terms = np.array([[1, 1], [1, 2], [1, 3], [1, 4.0]])
    assert left_out_line(terms, np.array([3, 5, 7, 100.0]))[3] == pytest.approx(9)
