"""The GPU backends against the corpus of published rates: their fit, and the studies that judge it."""
