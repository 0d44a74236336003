"""Notebooks run as reports, or opened in JupyterLab."""
