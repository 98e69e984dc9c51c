"""Weights that arrive in buckets, from Python or from a trainer's broadcasts. Only broadcasts need torch."""
