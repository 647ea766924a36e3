"""Sparse layers, and selecting and converting the layers of a model."""
