"""Scenarios: functions that run real clients against the lab broker and declare the expected findings."""
