"""TRL's trainers on the engine and the exact policy."""
