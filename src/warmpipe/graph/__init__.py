"""Everything that knows torch: fingerprints, tracing, compiling and running graphs."""
