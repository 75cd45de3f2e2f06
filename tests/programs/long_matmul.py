import signal
import sys
import threading
import time

import torch

import meshtwin as ttnn


def interrupt_once_under_way(start):
    """Nothing but the kernel uses this much processor time, however busy the machine is."""
    while time.process_time() < start + 1:
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)


signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
chip = ttnn.open_device(device_id=0)
distinct_rows = torch.randn(2**15 - 1).unfold(0, 2**14, 1)
a = ttnn.from_torch(distinct_rows, ttnn.bfloat4_b, layout=ttnn.TILE_LAYOUT, device=chip)
slowest = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi4, fp32_dest_acc_en=True)
if "--stop-from-a-thread" in sys.argv:
    threading.Thread(target=interrupt_once_under_way, args=[time.process_time()], daemon=True).start()
try:
    print("multiplying", flush=True)
    ttnn.matmul(a, a, compute_kernel_config=slowest)
except KeyboardInterrupt:
    print("interrupted")
