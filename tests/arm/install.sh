#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64 into the folder $1, with the wheels that the tests need. $1/python runs it under qemu.
set -euo pipefail
command -v qemu-aarch64 >/dev/null || { echo "This needs qemu-aarch64, from Debian's qemu-user." >&2; exit 1; }
rm -rf "$1"
mkdir -p "$1"/apt/{lists,archives}/partial
folder=$(realpath "$1")
touch "$folder/apt/status"

# With a state of its own, apt needs no root and installs nothing on this system.
apt() {
  apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
    -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" "$@"
}
apt update
apt install --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$folder/root"; done
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

# The script names itself as the interpreter, so that the processes that tests start are emulated too.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$PWD:$folder/wheels"
exec qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"

version=$("$folder/python" -c "import sys; print(*sys.version_info[:2], sep='.')")
"$2" install --quiet --target "$folder/wheels" --python-version "$version" --only-binary :all: \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
  . hypothesis pytest pytest-xdist
rm -r "$folder"/apt "$folder"/wheels/gocunets_py
