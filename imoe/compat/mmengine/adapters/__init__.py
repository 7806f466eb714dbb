"""Adapters for MMEngine's classes, a module for each kind. ``imoe.registry`` imports each on first use."""
