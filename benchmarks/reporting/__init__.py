"""The results of a run as verdicts, tables and plots."""
