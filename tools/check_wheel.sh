#!/usr/bin/env bash
# Install SOURCE (default: a wheel built here) into a new environment, and run a report in an empty folder
# without activating it. PYTHON picks the interpreter. No version is pinned, as for a user.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/env"
if [ -z "${SOURCE:-}" ]; then
    "$work/env/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
    SOURCE=$(echo "$work"/kernelbook-*.whl)
fi
"$work/env/bin/python" -m pip install --quiet "$SOURCE"
mkdir "$work/empty"
cd "$work/empty"
# shellcheck disable=SC2086
"$work/env/bin/kernelbook" report ${NOTEBOOKS-03 07}
grep -q 'src="data:image/png' reports/index.html
"$work/env/bin/python" -c 'import jax, platform; print("Passed on Python", platform.python_version(), "and JAX", jax.__version__)'
