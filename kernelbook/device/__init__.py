"""A device: its parameters, its file, its chip and its backend, resolved into one frozen record."""
