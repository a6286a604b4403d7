"""A stand-in for two NVIDIA H100s, on which the CUDA build of torch computes real numbers.

tools/README.md says what it shows and what it can't.
"""


def install() -> None:
    """Called at the end of `import torch`, in every process that runs on the stand-in."""
    from cuda_stand_in import attention, counting, kernels, library_calls, operators, streams

    for part in (streams, operators, attention, library_calls, kernels, counting):
        part.install()
