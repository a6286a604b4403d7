"""Changes that the compiler child makes to torch, for right results or for speed."""
