"""Pruning a trained model to 2:4 by calibration: in one shot, or during a run."""
