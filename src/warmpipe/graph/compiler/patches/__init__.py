"""Changes that the compiler child makes to torch, for right results or for speed.

- Indexes and integer divisors go through torch's own kernels. Inductor's throw inside a parallel
  region, which ends the process.
- The library checks the strides of each result that it gets from torch, and copies one that
  differs. Strides depend on the back end that torch picks at run time.
- Triton must not fuse a multiply and an add. It would do so across the 16-bit rounding that lies
  between them in eager code.
- On a CPU, no copy of a weight outlives its call. A kept copy would make some steps faster, but it
  could go stale. torch's counter misses a write through `.data`. Its copy-on-write flag misses a
  NumPy view, and can't be set on a mapped weight. Neither sees a write to the mapped file.

Where results depend on a patch, each build proves that it took effect, or else builds nothing. Each
result of a call into torch must have a check of its strides, each look-up must have gone through
our handler, and Inductor must have used our instruction set, start of a run and C++ commands.
"""
