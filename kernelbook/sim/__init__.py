"""Steps, buffers and operands; the checker that reads them, and the simulator that times them. Knows no chip."""
