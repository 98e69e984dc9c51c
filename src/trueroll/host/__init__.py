"""What trueroll asks of its machine: a model's files, cores and memory, and child processes."""
