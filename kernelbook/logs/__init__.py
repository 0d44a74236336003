"""llama.cpp's output as rows, and the comparison of two runs. `docs/logs.md` says what is understood."""
