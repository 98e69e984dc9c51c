"""Several upstreams as one backend: where a sample goes, failover, health and the control plane's I/O."""
