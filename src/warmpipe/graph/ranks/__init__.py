"""All that warmpipe knows of `torch.distributed`, its private names included.

`groups` describes the process groups that a module holds, `collectives` makes a graph's collective
calls, and `stand_ins` answers those calls locally while a graph is built or checked.
"""
