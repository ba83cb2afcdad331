"""How each row is measured. Each function here sets a trial up, and yields its `Sampler`."""
