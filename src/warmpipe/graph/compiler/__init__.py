"""Turns an exported program into a library, in a child process.

- Inductor patches global state, takes gigabytes and can crash, so it runs in a child. The child
  gets no weights. It is a new process, since a fork would inherit threads, CUDA state and patches.
- The child has a low priority. Eager code's threads wait for each other at every operator, so a
  step takes twenty times as long if one of them loses its core.
- On a GPU, the child ends with its job, because only a process's end frees its CUDA context.
- Inductor generates only the operators in `tracing/generated.py`. Its versions of many others are
  right only for ordinary values. The graph calls torch for those, and for custom operators, through
  one operator of ours, so the child imports none of the user's code. Inductor's pattern rewrites
  and constant folding are off, because they lose the NaN of `x * 0` and change hand-written
  attention.
- Code is built for a named CPU level and any number of threads. By default, Inductor builds for the
  builder's own CPU and thread count.
- Sources are dropped and paths are remapped, because entries get published. The library asks for no
  executable stack, which glibc refuses since 2.41.
- The headers and Inductor's C++ runtime are most of a small graph's build time, so a machine keeps
  them. They are precompiled only where the temporary folder has 512 MiB free.
- Equal blocks of a CPU's graph are compiled once. A block needs at least 12 operations, because
  nothing is fused across its edge. It is not shared under autocast, or if it writes to its inputs,
  returns views of them, has a subgraph or a size that depends on data, or uses two devices.
"""
