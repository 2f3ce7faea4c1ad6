"""A simulation as one self-contained HTML page."""
