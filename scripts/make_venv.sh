#!/bin/sh
# Usage: make_venv.sh FOLDER [PYTHON]. Names the system package that is missing, if one is.
set -eu
folder=$1
shift
[ $# -gt 0 ] || set -- python3 python3.11 python3.12 python3.10 python3.13 python3.14

missing() {
    echo "lmbucket needs $1. On Debian and Ubuntu: sudo apt-get install $2" >&2
    exit 1
}

python=
for candidate in "$@"; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 15))' 2>/dev/null; then
        python=$candidate
        break
    fi
done
[ -n "$python" ] || missing "Python 3.10 to 3.14 (name yours with PYTHON=...)" python3.11
name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

"$python" -c 'import ensurepip' 2>/dev/null || missing "Python's venv module" "$name-venv"
command -v "${CC:-gcc}" >/dev/null || missing "a C compiler" build-essential
[ -f "$headers/Python.h" ] || missing "Python's headers, to build GluonNLP" "$name-dev"
for library in gomp:1 quadmath:0; do
    file=lib${library%:*}.so.${library#*:}
    "$python" -c "import ctypes; ctypes.CDLL('$file')" 2>/dev/null ||
        missing "$file, for MXNet" "lib${library%:*}${library#*:}"
done
"$python" -m venv "$folder"
