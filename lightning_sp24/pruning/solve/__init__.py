"""From calibration statistics to 2:4 weights. Both ways of pruning end here."""
