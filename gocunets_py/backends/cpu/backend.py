from ..reference import ReferenceBackend


class CpuBackend(ReferenceBackend):
    name = "cpu"
