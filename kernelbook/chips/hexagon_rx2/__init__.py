"""The all-HVX Hexagon backend of January 2026, before and after its dots learnt to reduce two rows at once."""
