"""`sseproxy replay`: a captured request, run through the gate again."""
