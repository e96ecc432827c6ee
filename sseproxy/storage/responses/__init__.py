"""What OpenAI keeps for a Responses client, kept here for providers that keep nothing."""
