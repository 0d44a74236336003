"""From a preset, a GGUF file, a config.json or a Hugging Face name to the ops of a pass, and from those to its time.

A new family takes a few lines of `data/families.toml`, if it is made of the blocks in `layers`.
"""
