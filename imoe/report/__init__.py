"""Reads a work directory, says what is wrong with its run, and draws it. None of that imports torch."""

from imoe.report.health import Monitor
from imoe.report.records import Record, add_counts, numbers_in, read_log, read_records

__all__ = ['Monitor', 'Record', 'add_counts', 'numbers_in', 'read_log', 'read_records']
