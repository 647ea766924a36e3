"""What a run measures, keeps and draws."""
