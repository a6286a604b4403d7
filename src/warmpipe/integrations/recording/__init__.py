"""Describes a live pipeline and its calls as a `[[build]]` table: the reverse of loading a job."""
