"""Adapters for code that was written for other systems."""
