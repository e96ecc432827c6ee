"""One request's life: stages, attempts, and the record that is left."""
