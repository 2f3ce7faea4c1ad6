"""What may be disrupted, how much, and at what price: the rules that methods, admission and execution share."""
