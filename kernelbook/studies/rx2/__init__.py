"""The study of Hexagon's dual-row dot."""
