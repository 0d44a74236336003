"""Devices, steps, the checker, the simulator, the roofline and fitting. Knows no particular chip."""
