"""What TTNN makes of a matmul: its blocking, its verdict, its buffers and its output spec."""
