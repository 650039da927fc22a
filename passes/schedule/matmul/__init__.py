"""Schedules matrix products of few rows."""
