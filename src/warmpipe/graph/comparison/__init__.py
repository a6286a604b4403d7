"""Compares a graph with eager code, on real and on made-up values.

Start at `example.Example`. It keeps a `Reference` for each set of values, and checks a graph
against each by the rules in `agreement`. `variations` makes every eager run but the real one.

A comparison is four runs: eager code and the graph, on the real call and on made-up values. The
trial can't be one of them, because it runs under dispatch modes, in which torch takes other paths.
The real call looks blind if a scale is 0, if an output is nearly an input, or if an input, an
output or a matrix of weights is constant. It then gets a second set of made-up values.

1. A graph passes at once if its relative L2 error is plainly rounding. That is up to 1.5e-5 in
   float32. In 16 bits it is one last place, or two and a half with made-up weights.
2. Otherwise the model runs again while each operator's result is moved by about one rounding step.
   The graph's error may be twice that of this run.
3. Before a refusal, the model runs with its products and sums in a wider dtype. The graph passes if
   it is at most twice as far from that run as eager code is. On a flat picture, eager code's own
   norms are often the less exact.

Each stage also limits the error of the worst element, with a factor of eight in place of two.

To save memory, integers, masks, position tables and quantized weights keep their real values. So
does a weight that is larger than both 8 MB and a hundredth of the model, and so do the inputs
beyond the first 128 MB, unless those values are all equal.

A dynamic graph for a CPU is also compared at the lower edges of its range, and at up to twice the
traced size on each axis. That is skipped on a GPU, where a bad index would end the CUDA context,
and for a custom operator, whose kernel may read outside its buffers at a size that it never gets.
"""
