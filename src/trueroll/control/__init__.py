"""The control plane of the engine and the gateway: pauses, weight updates, sleep and adapters. No I/O.

`routes` reads a call into one of the `operations`. `updates` says when an update opens and ends, and `labels`
what its weights are called. A gateway also keeps track of its upstreams in `replicas` and `ledger`, and
`pool` says what to send them. docs/design/architecture.md lists the five rules that all of this keeps.
"""
