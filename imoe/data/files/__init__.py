"""What all data sets share: finding the files of a config, and reading lines, JSON and tables."""

__all__: list[str] = []
