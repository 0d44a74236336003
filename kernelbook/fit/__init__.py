"""From observations to fitted parameters and left-out scores, for a log and for published tables alike.

`log`, `studies` and `corpus` turn measurements into `observations`. `fitting` fits a device's parameters to them, and
`hierarchy` those of the `backends`. A user gets a `calibration`, and the published tables a `scorecard`.
"""
