"""Reads a work directory, says what is wrong with its run, and draws it. Nothing here imports torch."""

__all__: list[str] = []  # The command `imoe report` is the way in.
