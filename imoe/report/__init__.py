"""Reads a work directory, says what is wrong with its run, and draws it. Nothing here imports torch."""
