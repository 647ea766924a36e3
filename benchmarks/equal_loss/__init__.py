"""Speed at equal loss: what a setting gains in step time, less what it loses in each step."""
