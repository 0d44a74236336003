"""The generic engines on a device with warps: what a step asks of an SM. `docs/designs.md` is the manual.

A step's price comes from the shapes, types and places of what it touches, and never from the op. Three p-norms then
join times that overlap in part: a step's pipes; one block's path with its SM's other blocks; and that with L2 and DRAM.

To add a mechanism, count it here, under a new parameter of `PIPES` in `sm.py`. Put any constant's guess in
`tools/gpu_fit.py`, and keep the mechanism only if it improves the scores in `docs/accuracy.md`.

The gain from `hot` operands fades to nothing as the op grows from 1 to 1.5 times the last cache's size.
"""
