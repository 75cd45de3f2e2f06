import signal

import meshtwin as ttnn

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
chip = ttnn.open_device(device_id=0)
a = ttnn.ones([2**14, 2**14], ttnn.bfloat4_b, device=chip)
slowest = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi4, fp32_dest_acc_en=True)
try:
    print("multiplying", flush=True)
    ttnn.matmul(a, a, compute_kernel_config=slowest)
except KeyboardInterrupt:
    print("interrupted")
