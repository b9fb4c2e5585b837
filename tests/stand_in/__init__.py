"""A stand-in for CUDA, under which the CUDA build of torch finds cuda:0 and cuda:1 in host memory. It is not a GPU.

The C++ here becomes a preloaded libcuda.so.1, so allocators, streams, events and copies are torch's own code.
`operators` runs torch's kernels on the CPU, `matmuls` plays quanto's, and `controls` lets a test look inside.
`make gpu-rehearsal` sets all of it up.
"""

import os

IS_ACTIVE = os.environ.get("QREPACK_REHEARSAL") == "1"
