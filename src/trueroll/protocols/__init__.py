"""Each wire protocol as a pure translation to and from the core types: no I/O and no sampling."""
