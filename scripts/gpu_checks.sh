#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout, within ten minutes: tests, compute-sanitizer, the
# benchmark and a sweep of the launch table. Needs torch, CuPy, Numba and pytest; installs nothing.
# Usage: scripts/gpu_checks.sh [tests] [sanitizer] [bench] [sweep]     Logs go to $OUT (default gpu-report/).
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-gpu-report}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import cupy, torch; print(torch.cuda.get_device_name())' || {
  echo "This needs a GPU that torch and CuPy can use." >&2
  exit 2
}
mkdir -p "$out"
status=0

# step NAME SECONDS COMMAND...
step() {
  local name=$1 seconds=$2
  shift 2
  timeout "$seconds" "$@" >"$out/$name.log" 2>&1
  local code=$?
  echo "== $name: exit $code$([[ $code == 124 ]] && echo ", out of time")"
  tail -n 12 "$out/$name.log" | cut -c1-160
  [[ $code == 0 ]] || status=1
}

workers=()
"$python" -c 'import xdist' 2>/dev/null && workers=(-n 6)
# Only files with GPU tests are collected: the others import packages that a GPU machine may lack.
mapfile -t files < <(grep -rlE --include='test_*.py' 'mark\.gpu|def test_.*\b(device|backend)\b' tests)

[[ $# == 0 ]] && set -- tests sanitizer bench sweep
for part in "$@"; do
  case $part in
  tests)
    step tests 150 "$python" -m pytest -q -m gpu --continue-on-collection-errors "${workers[@]}" "${files[@]}"
    ;;
  sanitizer)
    # Torch's caching allocator would hide an overrun inside one of its large blocks.
    for tool in memcheck racecheck; do
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$tool" 60 compute-sanitizer --tool "$tool" --error-exitcode 1 \
        "$python" -m rtkernels check cuda
    done
    ;;
  bench)
    step bench 210 "$python" -u -m rtkernels bench attention roi forms boxes --device cuda --seconds 0.2 \
      --json "$out/bench.json"
    ;;
  sweep)
    step sweep 100 "$python" -u scripts/gpu_sweep.py
    ;;
  *)
    echo "Unknown part '$part'; expected tests, sanitizer, bench or sweep." >&2
    exit 2
    ;;
  esac
done
exit $status
