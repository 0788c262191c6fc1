"""Batch work: a request for each row of a table, with a manifest from which the work resumes."""
