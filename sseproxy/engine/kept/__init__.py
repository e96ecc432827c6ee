"""Answers that outlive their connection and their worker."""
