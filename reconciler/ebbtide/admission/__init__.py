"""The one place where proposals become commands."""
