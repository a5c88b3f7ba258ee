from importlib import metadata

from gocunets_py.support.extras import install_command


def test_an_extra_is_installed_by_the_names_of_its_own_packages(monkeypatch):
    lines = ["numpy>=2", 'cupy>=14; extra == "gpu"', 'toolkit[blas]==13.*; extra == "gpu"', 'hip; extra == "gpu2"']
    monkeypatch.setattr(metadata, "requires", lambda _: lines)
    assert install_command("gpu") == "pip install 'cupy>=14' 'toolkit[blas]==13.*'"


def test_a_clone_that_is_not_installed_installs_itself(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: metadata.distribution("no-such-distribution"))
    assert install_command("onnx") == "pip install '.[onnx]'"
