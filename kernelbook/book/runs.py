"""What notebooks 06 and 07 need beside `kb.estimate`, `kb.calibrate` and `kb.compare`."""

from kernelbook.studies.own_runs import SAMPLES, equal_runs, peaks, sample, whole_model_cells, whole_model_scores

__all__ = ["SAMPLES", "equal_runs", "peaks", "sample", "whole_model_cells", "whole_model_scores"]
