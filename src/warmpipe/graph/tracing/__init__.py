"""Turns a call into an exported program, without disturbing the module.

Start at `attempts.trace`. It makes an eager `trial` run, and then calls `export` until one works.

- Weights are inputs, because Inductor bakes small constants into its code, and keeps the others as
  raw pointers that go stale when a weight moves.
- The trace runs on a shadow, so other threads can go on serving. Export would drop a side effect.
  Here it shows as a change in the shadow, and becomes an output or is refused.
- The trial comes first so that a call which fails anyway is not blamed on the model, and so that
  whatever the code makes on first use is made of real tensors.
- A background build traces a frozen copy, and checks its key before and after, because pipelines
  cast, scale and move a module around its calls.
- What a call reads outside its module becomes conditions. No fixed list of names could be complete,
  and conditions can be checked without a trace.
- No hook sees `is`, so the key says which arguments are one object, or are the module's own.
- bitsandbytes' layers finish their set-up in their first call. They are made to do that just
  before, so that the first and the second call have one key.

Where results depend on a patch of torch, each trace proves that the patch took effect: other
threads still see what they saw before, a trial question about a size or a rank reaches our hook,
and the program has none of the operators that are left to torch.
"""
