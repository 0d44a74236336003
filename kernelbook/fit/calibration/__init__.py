"""Fitting a device's uncertain parameters to a user's own log."""
