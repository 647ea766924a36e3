"""`prune` as users call it: one-shot pruning, and then distillation from the dense model."""
