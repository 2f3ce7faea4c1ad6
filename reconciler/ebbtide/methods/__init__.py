"""The disruption methods, one file each."""
