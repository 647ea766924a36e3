"""The owner of each weight's mask, hidden values and packed copies, and where weights live."""
