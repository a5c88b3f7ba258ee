"""NVIDIA GPUs: CuPy for memory and streams, NVRTC for our kernels, cuDNN and cuBLAS for products."""
