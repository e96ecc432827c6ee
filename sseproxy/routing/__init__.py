"""Which targets a model name stands for, in which order, and which of them are cooling down."""
