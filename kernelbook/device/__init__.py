"""A device: its parameters, its file, its chip and its backend, resolved into one frozen record.

To add a chip's parameter, declare it and its words in `chips/*/hardware.py`, give its value in `data/devices/`, and
name it in a step's `work` or in `device.size`. List it in `migrations._ADDED_SINCE`, so that stored files get it.
One of the generic engines goes in `hardware.GENERIC` and in `Resources` of `design/generic.py`. One of a GPU goes in
`hardware.OF_A_GPU`, with its value in `gpu`.

A GPU is a row of `data/chips.csv`, and a CPU one of `data/cpus.csv`. A new architecture also goes in
`data/backends/common.toml`, and if it is a GPU's in `data/gpus/architectures.toml`.
"""
