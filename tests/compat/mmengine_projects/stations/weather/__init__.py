"""A package with a scope and registries of its own."""
