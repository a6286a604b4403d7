"""Build plans: which pipelines to call, and how, to fill a cache or to check one."""
