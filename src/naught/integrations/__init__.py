"""naught under other libraries. Each module imports its own library; this package imports none."""
