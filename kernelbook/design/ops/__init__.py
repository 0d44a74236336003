"""What the frame knows of an op: a function, and the shapes and types of its operands."""
