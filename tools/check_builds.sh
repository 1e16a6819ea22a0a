#!/usr/bin/env bash
# Compiles the native modules with other compilers and for other systems. A warning is an error.
#
# Usage: tools/check_builds.sh [clang] [linux-arm] [macos-arm] [macos-x86]; by default all.
# It needs CMake and Debian's clang and g++-aarch64-linux-gnu. Zig, which has the headers of
# macOS, comes from PyPI. All targets borrow this machine's Python headers, so none of them is run.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
work="$checkout/build/compilers"
python="$work/env/bin/python"

[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$work/env"
"$python" -m pip install --quiet nanobind numpy ziglang

build() {
  local name="$1"
  shift
  {
    cmake -S "$checkout" -B "$work/$name" -DCMAKE_BUILD_TYPE=Release -DHEADRACE_WERROR=ON \
      -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" "$@" &&
      cmake --build "$work/$name" --parallel "$(getconf _NPROCESSORS_ONLN)"
  } >"$work/$name.log" 2>&1 || { cat "$work/$name.log"; exit 1; }
  echo "ok: $name"
}

# The version is the oldest that pyproject.toml builds wheels for. Nothing is linked, because Zig does not
# take the options that nanobind gives Apple's linker.
for_macos() {
  "$python" -m pip install --quiet --upgrade --target "$work/numpy-macos" --platform macosx_14_0_arm64 \
    --only-binary :all: numpy
  build "$1" -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_INSTALL_NAME_TOOL=true -DCMAKE_CXX_LINKER_LAUNCHER=true \
    -DPython_NumPy_INCLUDE_DIR="$work/numpy-macos/numpy/_core/include" \
    -DCMAKE_CXX_COMPILER="$python;-m;ziglang;c++;-target;$2-macos.11.0;-mcpu=$3"
}

[ $# -gt 0 ] || set -- clang linux-arm macos-arm macos-x86
for target in "$@"; do
  case "$target" in
    clang) build "$target" -DCMAKE_CXX_COMPILER=clang++ ;;
    linux-arm) build "$target" -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ ;;
    macos-arm) for_macos "$target" aarch64 apple_m1 ;;
    macos-x86) for_macos "$target" x86_64 penryn+crc32 ;;
    *) echo "Expected clang, linux-arm, macos-arm or macos-x86, but got $target." >&2; exit 1 ;;
  esac
done
