"""One client for each dialect that an upstream speaks, and what an upstream is probed for."""
