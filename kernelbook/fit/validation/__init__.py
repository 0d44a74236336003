"""The cost models against published measurements: a module for each pull request, and the scorecard."""
