"""From a GGUF file or a preset to the ops of a pass, and from those to its time."""
