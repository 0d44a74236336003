"""DMA buffer descriptors of AMD's NPUs: their addresses, their legality, and their text. Plain Python."""
