"""The generic engines on a device with warps: what a step asks of an SM. `docs/designs.md` is the manual.

A step's price comes from the shapes, types and places of what it touches, and never from the op. Three p-norms then
join times that overlap in part: a step's pipes; one block's path with its SM's other blocks; and that with L2 and DRAM.
"""
