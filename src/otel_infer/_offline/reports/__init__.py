"""Presents an analysis."""
