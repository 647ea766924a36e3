"""`prune`: calibrating and pruning a model block by block, with no trainer."""
