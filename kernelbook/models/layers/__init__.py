"""The blocks that a layer is made of. Each gives its ops, as llama.cpp builds them, and the size of its cache."""
