"""The wire formats: their interfaces, a registry, and one folder for each codec."""
