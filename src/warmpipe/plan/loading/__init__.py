"""Loads a job's pipeline and sets it up, as a user's own script would."""
