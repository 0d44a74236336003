"""From observations to fitted parameters and left-out scores, for a log and for published tables alike."""
