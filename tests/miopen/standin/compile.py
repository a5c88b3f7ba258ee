"""Stands in for a GPU's compiler: `compile.py CLANG [OPTIONS] SOURCE -o LIBRARY` builds a host library."""

import os
import re
import subprocess
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
FOR_HOST = ["--target=x86_64-linux-gnu", "-mf16c", "-fPIC", "-Wno-everything"]
KERNEL = 'spir_kernel|section "entries"'
LANGUAGES = {
    "cl": ["-xcl", "-cl-std=CL2.0", "-include", f"{HERE}/opencl.h"],
    "cpp": ["-xc++", "-std=c++17", "-include", f"{HERE}/hip.h"],
    "cu": ["-xc++", "-std=c++17", "-include", f"{HERE}/hip.h", "-DOUR_KERNEL"],
}


def entry(definition):
    """From the head of a kernel in LLVM's IR, a function that takes its arguments as one C struct."""
    name, listed = re.search(r"@(\w+)\((.*)\)[^()]*\{$", definition).groups()
    fields, reads, arguments = [], [], []
    for i, parameter in enumerate(re.findall(r'(?:"[^"]*"|[^,])+', listed)):
        struct = re.search(r"byval\((.*)\) align \d+", parameter)
        fields.append(struct[1] if struct else re.search(r"<[^>]*>|\w+", parameter)[0])
        reads.append(f"%at{i} = getelementptr %packed.{name}, ptr %all, i32 0, i32 {i}")
        reads += [] if struct else [f"%value{i} = load {fields[i]}, ptr %at{i}, align 1"]
        arguments.append(f"ptr {struct[0]} %at{i}" if struct else f"{fields[i]} %value{i}")
    call = f"call {'spir_kernel' * ('spir_kernel' in definition)} void @{name}({', '.join(arguments)})"
    packed = f"%packed.{name} = type {{{', '.join(fields)}}}"
    head = f'define void @enter_{name}(ptr %all) "frame-pointer"="all" {{'  # barriers walk the stack
    return "\n".join([packed, head, *reads, call, "ret void\n}\n"])


def run(command, given=b""):
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE)
    return sys.exit(1) if done.returncode else done.stdout


def main(clang, *arguments):
    *options, source, _, library = arguments
    kept = [option for option in options if option[:2] in ("-D", "-I")]
    language = [*LANGUAGES[source.rpartition(".")[2]], f"-I{os.environ['ROCM_PATH']}/empty"]
    # Unoptimised, or loads could move past barriers.
    ir = run(
        [clang, *FOR_HOST, *language, *kept, "-O0", "-fno-discard-value-names", "-S", "-emit-llvm", source, "-o-"]
    ).decode()
    if not source.endswith(".cu"):  # MIOpen moves vectors at any element's address, which AMD's GPUs allow
        ir = re.sub(r"(?m)^(  (?:store|\S+ = load) .*, align) (?:16|32|64)\b", r"\1 1", ir)
    if "FFT" in source:  # its kernels count on a wavefront's lanes moving in step
        ir = re.sub(
            r"(?m)^(?=  (store|\S+ = load) (<2 x )?float.* ptr %arrayidx)", "  call void @standin_barrier()\n", ir
        )
    # MIOpen's headers define functions in GPU assembly. Once private, those that nothing calls are dropped.
    ir = re.sub(f"(?m)^define (?!internal|linkonce|weak|.*(?:{KERNEL}))", "define internal ", ir)
    ir += "".join(map(entry, re.findall(f"(?m)^define .*(?:{KERNEL}).*$", ir)))
    run([clang, *FOR_HOST, "-O1", "-xir", "-", "-c", "-o", f"{library}.part"], ir.encode())
    run(["ld", "-shared", "-Bsymbolic", "-z", "noexecstack", f"{library}.part", "-o", library])


if __name__ == "__main__":
    main(*sys.argv[1:])
