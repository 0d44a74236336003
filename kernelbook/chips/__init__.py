"""The chips: for each, its hardware, a file for each kernel, and the chain in which its backend tries them."""
