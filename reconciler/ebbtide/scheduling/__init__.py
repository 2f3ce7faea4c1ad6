"""Would this pod fit, and where. No I/O and no clock."""
