"""Calls providers. This package alone imports requests."""
