"""Figures, with one look throughout. They draw tables and plans, and compute nothing."""
