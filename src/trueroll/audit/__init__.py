"""Checks of rollout files (`trueroll verify`) and of the servers that make them (`trueroll audit`)."""
