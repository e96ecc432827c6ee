"""What requests use and cost: prices, limits, the recorder and reports."""
