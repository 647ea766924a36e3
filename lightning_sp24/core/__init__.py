"""The maths of a layer, an MLP and experts, as functions of their weights. Start at `linear.py`."""
