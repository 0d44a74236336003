"""The tuned ops beside ggml, OpenBLAS and XLA, on this machine."""
