"""Schedules, recipes, statistics and the controller. Nothing here knows about a trainer."""
