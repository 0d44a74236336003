"""The ET-SoC-1 study: its validation, and everything that notebook 01 computes."""
