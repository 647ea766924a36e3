"""Selecting the layers of a model, converting them, and giving them back."""
