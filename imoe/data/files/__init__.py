"""What all datasets share: finding the files of a config, and reading lines, JSON and tables."""

__all__: list[str] = []
