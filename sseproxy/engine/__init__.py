"""The one way to a provider or a store: a `Call` goes through the steps and the attempt loop, and gets a `Reply`."""
