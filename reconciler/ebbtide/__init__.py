"""Ebbtide."""
