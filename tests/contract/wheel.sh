#!/usr/bin/env bash
# Builds the wheel from a copy of the sources, installs it into a clean environment outside the checkout, and trains there.
set -euo pipefail
cd "$(dirname "$0")/../.."
unset PYTHONPATH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
tar --create --exclude __pycache__ --exclude '.*' gocunets_py pyproject.toml README.md LICENSE | tar --extract -C "$work/source"
cd "$work"
"${PYTHON:-python3}" -m venv env
cp -R source/gocunets_py expected
env/bin/pip wheel --quiet --no-deps ./source
env/bin/pip install --quiet ./*.whl

# Kernels, styles and data must all have come along.
diff --recursive --exclude __pycache__ expected env/lib/python*/site-packages/gocunets_py

megabytes=$(($(du -sk env | cut -f1) * 1024 / 1000000))
echo "The environment takes $megabytes MB, and may take 350."
test "$megabytes" -lt 350

export XDG_CACHE_HOME="$work/cache"
env/bin/gocunets train --data fashion-mnist-sample --backend cpu --epochs 1 --out run
test -s run/report.html
env/bin/gocunets evaluate run --data fashion-mnist-sample --backend cpu --json |
  env/bin/python -c "import json, sys; result = json.load(sys.stdin); print(result); assert result['accuracy'] > 0.7"
env/bin/python -c "from PIL import Image; Image.new('L', (40, 30)).save('dark.png')"
env/bin/gocunets predict run dark.png --backend cpu | grep '^dark.png,'

# With no clone at hand, the command that an error names must be enough.
rm -r source
advice=$(env/bin/gocunets export run 2>&1 | grep --only-matching 'pip install .*' || true)
eval "env/bin/${advice:?} --quiet"
env/bin/gocunets export run model.onnx
test -s model.onnx
