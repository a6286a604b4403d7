"""Plain data and rules: keys, manifests, and whether a graph serves a request."""
