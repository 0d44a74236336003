"""The chips: for each, its hardware, a file for each kernel, and the chain in which its backend tries them.

To add a kernel, write it in the chip's folder, importing from the modules of `design`, not the package, which sits
above the chips. Add it to the chain in `design.py`, after `ROOFLINE` if it runs only by name. Then `verify` it,
document it, and give it a line in `tests/chips/pinned.jsonl`.

A new chip needs a folder whose `hardware.py` imports no JAX, entries in `HARDWARE` and `chain_of` in `catalogue.py`,
and files in `data/devices/` and `data/measurements/`. Write its study in `fit/studies.py`, and list that in
`fit/scorecard.py`.
"""
