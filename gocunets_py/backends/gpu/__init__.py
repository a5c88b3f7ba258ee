"""What every GPU backend shares: kernels generated from fused loops, and their replay."""
