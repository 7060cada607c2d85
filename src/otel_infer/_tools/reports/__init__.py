"""Presents an analysis. `tables` and `verdicts` make `blocks`, which `formats` writes out."""
