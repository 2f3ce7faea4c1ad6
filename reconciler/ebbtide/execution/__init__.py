"""Taint, launch, drain, terminate, roll back, resume."""
