#!/usr/bin/env bash
# Usage: tools/build_wheel.sh PYTHON FOLDER
#
# Builds the sdist, a wheel from that for PYTHON, and leaves both in FOLDER. auditwheel gives the wheel
# the manylinux tag of the oldest C library that it runs with, which depends on this machine's.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

"$1" -m venv "$work/env"
PATH="$work/env/bin:$PATH"
python -m pip install --quiet auditwheel build patchelf
python -m build --outdir "$work/dist" "$checkout"
auditwheel repair --wheel-dir "$2" "$work"/dist/*.whl
mv "$work"/dist/*.tar.gz "$2"
