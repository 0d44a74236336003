"""Models against measurements: one study for each pull request, the scorecard, and timings made here."""
