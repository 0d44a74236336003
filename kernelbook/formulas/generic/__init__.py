"""A device of which only the peaks are known, and the roofline on which other designs fall back."""
