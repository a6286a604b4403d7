"""All that warmpipe knows of `torch.distributed`, its private names included.

`groups` describes the process groups that a module holds, `collectives` makes a graph's collective
calls, and `stand_ins` answers those calls locally while a graph is built or checked.

- A collective is a call into torch that takes a token from the one before, so Inductor can neither
  move nor drop it. It repeats eager code's own operator, because other ranks may run eagerly.
- During a build, collectives return made-up values. If a library stores one in a dict, the write is
  undone. If it memoizes one, the module gets no graph.
- A rehearsal makes real collectives, since FSDP keeps the weights that it has gathered. Only
  `cachectl build`, whose pipeline serves nobody, rehearses with stand-ins.
- FSDP frees a block's weights after its call, so a build of such a block works on copies.
"""
