"""Training toward a teacher's predictions, beside the user's own loss."""
