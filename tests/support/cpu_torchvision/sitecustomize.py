"""Lets PyPI's torchvision, which is built for CUDA, import beside a CPU build of torch.

Its compiled operators do not load there, and it then fails on two that it expects. Video processors use neither.
`make test-video` puts this folder on the path, so that worker processes get the same help.
"""

import torch

try:
    import torchvision
except RuntimeError:
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision  # noqa: F401
