"""The generic engines on a device with warps: what a step asks of an SM. `docs/gpus.md` is the manual."""
