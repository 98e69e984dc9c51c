"""From an image file to the ids and the pixels that a model reads."""
