"""Schedules, recipes, statistics and the session. Nothing here knows about a trainer."""
