#!/usr/bin/env bash
# Installs the last commit from a wheel, the sdist and a git URL, outside the checkout, on each
# interpreter given, and runs the quick start there.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

for python in "$@"; do
  "$python" -c "" || { echo "No interpreter $python. Name others with PYTHONS=..." >&2; exit 1; }
done

git clone --quiet "$checkout" clone
"$1" -m venv builder
builder/bin/pip install --quiet --disable-pip-version-check build
builder/bin/python -m build --sdist --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
sdist="$(echo "$work"/dist/*.tar.gz)"
cp clone/examples/quickstart.py .

for python in "$@"; do
  for origin in ${ORIGINS:-wheel sdist git}; do
    rm -rf env wheels
    "$python" -m venv env
    pip=(env/bin/pip --quiet --disable-pip-version-check)
    case "$origin" in
      wheel)
        "${pip[@]}" wheel --no-deps --wheel-dir wheels "$sdist"
        "${pip[@]}" install wheels/*.whl ;;
      sdist) "${pip[@]}" install "$sdist" ;;
      git) "${pip[@]}" install "git+file://$work/clone" ;;
      *) echo "Expected wheel, sdist or git in ORIGINS, but got $origin." >&2; exit 1 ;;
    esac
    # The quick start needs only one of the two native modules.
    env/bin/python -c "
import importlib.resources, headrace.formats._records
assert importlib.resources.files('headrace').joinpath('py.typed').is_file()"
    env/bin/python quickstart.py >quickstart.log
    grep -q "with prefetch:" quickstart.log
    echo "ok: $(env/bin/python --version), from the $origin"
  done
done
