#!/bin/sh
# Creates .venv with the interpreter that .python-version names, unless it already has that version.
# The interpreter is $PYTHON, else one on PATH, else one that uv finds or downloads.
set -eu
version=$(cat .python-version)

has_version() {
    "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2>/dev/null
}

find_with_uv() {
    uv=$(command -v uv) || {
        directory=$(mktemp -d)
        trap 'rm -rf "$directory"' EXIT
        python3 -m pip install --quiet --target "$directory" uv >&2 && uv=$directory/bin/uv
    }
    "$uv" python find --system "$version" ||
        { "$uv" python install --no-bin "$version" >&2 && "$uv" python find --system "$version"; }
}

if has_version .venv/bin/python && test -x .venv/bin/pip; then
    exit
fi
python=${PYTHON:-python$version}
if test -z "${PYTHON:-}" && ! has_version "$python"; then
    python=$(find_with_uv 2>/dev/null) || true
fi
if ! has_version "$python"; then
    echo "ct2: install Python $version (or set PYTHON to its path); Ray has no build for a later one" >&2
    exit 1
fi
"$python" -m venv --clear .venv
