"""The Hexagon VTCM study: its validation, and everything that notebook 02 computes."""
