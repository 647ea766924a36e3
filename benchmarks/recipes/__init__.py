"""What each recipe costs in accuracy, measured through the real callback."""
