"""Frozen values, and how manifests become them."""
