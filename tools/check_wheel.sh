#!/usr/bin/env bash
# Install SOURCE (default: a wheel built here) into a new environment, and run a report in an empty folder
# without activating it. No version is pinned, as for a user.
# PYTHON picks the interpreter, and "newest" is conda-forge's latest. TESTS are run there too, in JOBS processes.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
unset PYTHONPATH # only the installed package may be found
unset PYTHONDONTWRITEBYTECODE # pip compiles nothing here, so every process would compile JAX's source again
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

interpreter=${PYTHON:-python3}
if [ "$interpreter" = newest ]; then
    if ! command -v micromamba >/dev/null; then
        echo "The newest Python comes from micromamba, which is not on the PATH. Install it, or set NEWEST=python3.X" >&2
        exit 2
    fi
    micromamba create --quiet --yes --prefix "$work/newest" --channel conda-forge python
    interpreter=$work/newest/bin/python
fi
"$interpreter" -m venv "$work/env"
python=$work/env/bin/python
if [ -z "${SOURCE:-}" ]; then
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
    SOURCE=$(echo "$work"/kernelbook-*.whl)
fi
"$python" -m pip install --quiet --no-compile "$SOURCE"

mkdir "$work/empty"
cd "$work/empty"
# shellcheck disable=SC2086
"$work/env/bin/kernelbook" report ${NOTEBOOKS-03 07}
grep -q 'src="data:image/png' reports/index.html

if [ -n "${TESTS:-}" ]; then
    "$python" -m pip install --quiet --no-compile hypothesis pytest pytest-xdist
    # The copy has no package beside it, so the tests and the processes that they start import the installed one.
    cp -R "$checkout/tests" "$checkout/pyproject.toml" .
    # shellcheck disable=SC2086
    "$python" -m pytest --quiet --numprocesses "${JOBS:-2}" -m 'not slow' $TESTS
fi
"$python" -c 'import jax, platform; print("Passed on Python", platform.python_version(), "and JAX", jax.__version__)'
