"""Every signature, struct and enum that we bind, against the real miopen.h. The C++ compiler is the judge."""

import ctypes
import re
import subprocess
from pathlib import Path

from gocunets_py.backends.amd import api
from tests.miopen import FOLDER

SCALARS = {
    ctypes.c_int: "int",
    ctypes.c_size_t: "size_t",
    ctypes.c_float: "float",
    ctypes.c_bool: "bool",
    ctypes.c_void_p: "void*",
}
# ctypes has no `const`, so it is dropped from the header's parameters. Nothing else may differ.
PREAMBLE = """
#include <miopen/miopen.h>
#include <type_traits>
template <class T> struct Plain { using type = T; };
template <class T> struct Plain<const T*> { using type = T*; };
template <class R, class... P> auto plain(R (*)(P...)) -> R (*)(typename Plain<P>::type...);
"""


def spelled(kind):
    if issubclass(kind, ctypes._Pointer):
        return spelled(kind._type_) + "*"
    return SCALARS.get(kind) or f"miopen{kind.__name__}_t"


def signature(name, parameters):
    ours = f"miopenStatus_t (*)({', '.join(map(spelled, parameters))})"
    return {name: f"std::is_same_v<decltype(plain({name})), {ours}>"}


def enum(kind):
    claims = {kind.__name__: f"std::is_enum_v<{spelled(kind)}> && sizeof({spelled(kind)}) == sizeof(int)"}
    return claims | {name: f"{spelled(kind)}::{name} == {int(value)}" for name, value in kind.__members__.items()}


def struct(kind):
    claims = {kind.__name__: f"sizeof({spelled(kind)}) == {ctypes.sizeof(kind)}"}
    for name, field in kind._fields_:
        member = f"decltype({spelled(kind)}::{name})"
        is_enum = f"std::is_enum_v<{member}> && sizeof({member}) == sizeof(int)" if field is ctypes.c_int else "false"
        same = f"(std::is_same_v<{member}, {spelled(field)}> || ({is_enum}))"
        claims[name] = f"offsetof({spelled(kind)}, {name}) == {getattr(kind, name).offset} && {same}"
    return claims


def refuted(claims):
    """The names of the claims that are false, or that name something which the header lacks."""
    source = PREAMBLE + "".join(f'#line 1 "{name}"\nstatic_assert({claim});\n' for name, claim in claims.items())
    options = ["-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-DMIOPEN_BETA_API", "-xc++", "-"]
    command = ["g++", "-isystem", FOLDER / "standin/include", *options]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    names = set(re.findall(r"^(\w+):1:\d+: error", result.stderr, re.MULTILINE))
    assert names or not result.returncode, result.stderr
    return names


def defined(base):
    return [x for x in vars(api).values() if isinstance(x, type) and base in x.__bases__]


def merged(claims):
    return {name: claim for each in claims for name, claim in each.items()}


def test_signatures():
    assert refuted(merged(signature(*item) for item in api.SIGNATURES.items())) == set()


def test_enums():
    assert api.Status in defined(api.Enum)
    assert refuted(merged(map(enum, defined(api.Enum)))) == set()


def test_structs_and_handles():
    assert api.ConvAlgoPerf in defined(ctypes.Structure) and api.Handle in defined(ctypes.c_void_p)
    handles = {kind.__name__: f"std::is_pointer_v<{spelled(kind)}>" for kind in defined(ctypes.c_void_p)}
    union = {name: f"offsetof(miopenConvAlgoPerf_t, {name}) == 0" for name in ("bwd_data_algo", "bwd_weights_algo")}
    assert refuted(merged([*map(struct, defined(ctypes.Structure)), handles, union])) == set()


def test_only_the_table_reaches_the_library():
    sources = {path.name: path.read_text() for path in Path(api.__file__).parent.glob("*.py")}
    assert [name for name, text in sources.items() if "libraries.miopen()" in text] == ["api.py"]


def test_planted_mistakes_are_found():
    class DataType(api.Enum):
        miopenFloat = 1
        miopenBFloat16 = 4
        miopenLSTM = 2  # the right number, of another enum

    class ConvAlgoPerf(ctypes.Structure):
        _fields_ = (("fwd_algo", ctypes.c_int), ("time", ctypes.c_int), ("memory", ctypes.c_size_t))

    table = api.SIGNATURES
    wrong = {
        "miopenDestroy": (api.TensorDescriptor,),
        "miopenConvolutionForward": (*table["miopenConvolutionForward"][:-1], ctypes.c_int),
        "miopenConvolutionBackwardData": table["miopenConvolutionBackwardWeights"],
        "miopenRNNBackwardData": table["miopenRNNBackwardData"][:-2],
        "miopenNonesuch": (),
    }
    claims = merged([*(signature(*item) for item in wrong.items()), enum(DataType), struct(ConvAlgoPerf)])
    assert refuted(claims) == {*wrong, "miopenBFloat16", "miopenLSTM", "time"}
