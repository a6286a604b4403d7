"""Loads compiled graphs and runs them.

- A library checks nothing. Given another dtype, size or stride, it returns a wrong result.
- Neither export nor Inductor keeps the outputs' strides and aliasing. They are read off an eager
  run, for each layout.
- Once a graph has begun to write state or to make collectives, an error ends the call.
- GPU kernels assume aligned inputs, and `weight.data = ...` can move a weight without changing its
  layout. So the runner checks the addresses on each call.
- A library is loaded from a private copy of the verified bytes. On NFS, a mapped file that another
  machine deletes ends the process.
- Loading uses torch's private runner, because the public loader probes the compiler for seconds.
"""
