# Sourced by the scripts that check a special build of the kernels. PYTHON names the interpreter.
set -euo pipefail
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=${PYTHON:-$repo/.venv/bin/python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OPENBLAS_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1

# Installs packages from PyPI into a folder of $work.
fetch() {
  "$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
    --target "$work/$1" "${@:2}"
}

# Makes $work/site/relume. Arguments go to CMake.
build_package() {
  fetch tools cmake nanobind ninja
  local cmake=$work/tools/cmake/data/bin/cmake
  PATH=$work/tools/bin:$PATH "$cmake" -S "$repo" -B "$work/build" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python" \
    -Dnanobind_DIR="$work/tools/nanobind/cmake" "$@"
  "$cmake" --build "$work/build" --parallel "${JOBS:-$(nproc)}" -- --quiet
  mkdir "$work/site"
  tar -C "$repo/src" --exclude='*.so' --exclude=__pycache__ -c relume | tar -C "$work/site" -x
  "$cmake" --install "$work/build" --prefix "$work/site" >/dev/null
}

# Runs Python with that package. -S keeps an editable install from taking its place.
with_package() {
  local packages
  packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  PYTHONPATH=$work/site:$packages "${launcher[@]}" "$python" -S "$@"
}

# Runs tests/helpers/awkward_frames.py on it, with the named sets or else all.
check_package() {
  with_package "$repo/tests/helpers/awkward_frames.py" "$@"
}
launcher=(env)
