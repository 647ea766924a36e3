"""The sparse layers, for training and for inference."""
