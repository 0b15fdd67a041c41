import os

# Ranks are forked from this process, so it must start neither CUDA nor a thread pool.
# The CUDA tests run in fresh processes, with the devices that were visible here.
os.environ.setdefault("TEST_CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch._dynamo  # DDP and the optimizers import it lazily; pay for that once, before forking.

torch.set_num_threads(1)
