"""Everything that knows diffusers: finding components, and serving their calls."""
