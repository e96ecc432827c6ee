"""Editors that make up in a reply for what the provider could not be asked to do."""
