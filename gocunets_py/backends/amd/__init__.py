"""AMD GPUs: MIOpen through ctypes, and all else through hip-python. It has never run on one; see docs/amd.md."""
