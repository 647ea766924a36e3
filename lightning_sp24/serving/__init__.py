"""Serving a 2:4 model: its weights packed in memory, and compact in a file."""
