"""What a request can ask for. Each operation says how its body and its reply are treated."""
