#!/usr/bin/env bash
# Installs the last commit into new environments outside the checkout, and runs the quick start and some
# of the tests in each. It needs micromamba, and takes other Pythons and PyTorch from conda-forge.
#
# Usage: [TESTS="tests/formats ..."] tools/check_installs.sh [CHECK ...]; by default all of these:
#
#   wheel            what `make wheel` builds from the sdist, with no compiler on the PATH
#   git              pip builds it from a git URL
#   3.12-numpy1      the newest libraries that go with NumPy 1.26, on the last Python that has it
#   3.13, 3.14       a conda Python, with the newest libraries; or give the path of any interpreter
#   floors           the oldest that pyproject.toml allows of NumPy, the readers' libraries and JAX
#   floors-numpy2    the oldest of the readers' libraries that go with NumPy 2
#   frameworks       the oldest PyTorch, TensorFlow, Lightning, Accelerate and Ray
#   trainers         the oldest Transformers and Keras, which need newer frameworks than those
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

system_python="${PYTHON:-python3}"
readers=(array-record audio hdf5 lerobot msgpack remote s3 zarr zstd)
# Later versions of pyarrow need NumPy 2, but do not declare it.
numpy_1=("numpy<2" "pyarrow<26")

quietly() {
  "$@" >log 2>&1 || { cat log; exit 1; }
}

new_venv() {
  "$1" -m venv --clear env
}

new_conda() {
  rm -rf env
  quietly micromamba create --yes --prefix "$work/env" --override-channels --channel conda-forge pip "$@"
}

install() {
  quietly tools/bin/uv pip install --python env/bin/python --only-binary :all: "$@"
}

installed() {
  tools/bin/uv --quiet pip list --python env/bin/python --format freeze
}

# It may change no version that is there.
install_beside() {
  installed >installed.txt
  install --constraints installed.txt "$@"
}

# Sets `dist` to a folder with the wheel for the environment's Python.
build() {
  dist="$work/dist/$(env/bin/python -c 'import sys; print(sys.implementation.cache_tag)')"
  [ -d "$dist" ] || quietly clone/tools/build_wheel.sh "$work/env/bin/python" "$dist"
}

# Takes the names of extras, and then any further requirements after a `--`.
install_oldest() {
  local extras=()
  while [ $# -gt 0 ] && [ "$1" != -- ]; do
    extras+=(--extra "$1")
    shift
  done
  install --resolution lowest-direct --requirements clone/pyproject.toml "${extras[@]}" "$@"
}

floor_of() {
  grep -oP "^$1 = \[\"$1>=\K[0-9.]+" clone/pyproject.toml
}

quick_start() {
  env -i PATH="$work/env/bin" HOME="$work" python clone/examples/quickstart.py >quickstart.log
  grep -q "with prefetch:" quickstart.log
  # The quick start needs only one of the native modules.
  env/bin/python -c "
import importlib.resources, headrace.episodes._replay, headrace.formats._jpeg, headrace.formats._records
assert importlib.resources.files('headrace').joinpath('py.typed').is_file()"
}

run_tests() {
  build
  install_beside "$(echo "$dist"/*.whl)[test]"
  quick_start
  # shellcheck disable=SC2086
  (cd clone && ../env/bin/python -m pytest -q -n 2 -rfE --disable-warnings ${TESTS:-$*})
}

# Between them, these read every stored format, and lean most on the interpreter's internals.
run_quick_tests() {
  run_tests tests/test_{bytecode,programs,stored}.py tests/formats/test_images.py "$@"
}

check() {
  case "$1" in
    wheel)
      new_venv "$system_python"
      build
      PATH="$work/env/bin" pip install --quiet --only-binary :all: "$dist"/*manylinux*.whl
      quick_start ;;
    git)
      new_venv "$system_python"
      quietly env/bin/pip install "git+file://$work/clone"
      quick_start ;;
    3.12-numpy1)
      new_conda python=3.12
      install "${numpy_1[@]}"
      run_quick_tests ;;
    3.*)
      new_conda "python=$1"
      run_quick_tests ;;
    /*)
      new_venv "$1"
      run_quick_tests ;;
    floors)
      new_conda python=3.11
      install_oldest "${readers[@]}" jax
      run_quick_tests tests/frameworks/test_jax.py ;;
    floors-numpy2)
      new_conda python=3.11
      install_oldest "${readers[@]}" -- "numpy>=2"
      run_quick_tests ;;
    frameworks)
      # PyPI's PyTorch would bring several GB of CUDA.
      new_conda python=3.11 numpy=1.26 "pytorch=$(floor_of torch).0=cpu_generic*"
      install_oldest accelerate lightning ray tensorflow
      install_beside "${numpy_1[@]}"
      # The rest of the tests on a Ray cluster take minutes.
      PYTEST_ADDOPTS="-k 'not (TestOnSharedActors or actors_see_the_program)'" \
        run_tests tests/frameworks tests/test_ray.py ;;
    trainers)
      new_conda python=3.11 "pytorch=*=cpu_generic*"
      install_oldest keras transformers
      install_beside tensorflow-cpu
      run_tests tests/frameworks/test_{keras,torch_trainers}.py ;;
    *)
      echo "Expected one of the checks that $0 lists, but got $1." >&2
      exit 1 ;;
  esac
}

git clone --quiet "$checkout" clone
"$system_python" -m venv tools
quietly tools/bin/pip install uv

[ $# -gt 0 ] || set -- wheel git 3.12-numpy1 3.13 3.14 floors floors-numpy2 frameworks trainers
with_floors="$(grep -oP '"\K[a-z0-9-]+(?=[^"]*>=)' clone/pyproject.toml | paste -sd '|')"
failed=()
set +e
for name in "$@"; do
  (
    set -e
    check "$name"
    echo "ok: $name, on $(env/bin/python --version) with $(installed | grep -E "^($with_floors)==" | xargs)"
  )
  # As the condition of an `if`, the subshell would go on after an error.
  # shellcheck disable=SC2181
  [ $? = 0 ] || failed+=("$name")
done
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
