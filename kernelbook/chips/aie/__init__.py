"""IRON's batched bf16 GEMV on AMD's NPUs, before and after its transfers became one descriptor for each column.

The order in which a core sums its lanes is assumed.
"""
