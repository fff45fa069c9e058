#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout. Needs torch, CuPy, Numba and pytest; installs nothing.
#
# Usage: scripts/gpu_checks.sh [PART ...]        With no part, all of them in turn.
#   tests, tests-FOLDER    the GPU tests: all, or those under tests/FOLDER
#   translator             the same PTX on the card and through the CPU's translator, against the same values
#   extensions             every test of the loader, with its fixtures on the card and on the CPU
#   memcheck, racecheck    `rtkernels check cuda` under that tool of compute-sanitizer
#   bench-SUITE            one suite of `rtkernels bench`
#   tune                   `rtkernels tune`, into a file of its own; the user's tuning is left alone
#
# A part is stopped after $PART_SECONDS (default 420), so one fits a ten-minute job. Its log, and a
# benchmark's JSON, grow under $OUT (default gpu-report/) as it runs, and outlast a timeout.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-gpu-report}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

[[ $# == 0 ]] && set -- tests translator extensions memcheck racecheck bench-{attention,roi,sample,dcn,forms,boxes} tune
for part in "$@"; do
  [[ $part =~ ^(tests|(tests|bench)-[a-z_]+|translator|extensions|memcheck|racecheck|tune)$ ]] || {
    echo "Unknown part '$part'; expected tests, tests-FOLDER, translator, extensions, memcheck, racecheck, bench-SUITE or tune." >&2
    exit 2
  }
done
timeout 60 "$python" -c 'import cupy, torch; print(torch.cuda.get_device_name())' || {
  echo "This needs a GPU that torch and CuPy can use." >&2
  exit 2
}
mkdir -p "$out"
status=0

logged() {
  timeout --kill-after 10 "${PART_SECONDS:-420}" "$@" >"$out/$part.log" 2>&1
  local code=$?
  echo "== $part: exit $code$([[ $code == 124 ]] && echo ", out of time")" | tee -a "$out/summary.log"
  tail -n 12 "$out/$part.log" | cut -c1-160
  [[ $code == 0 ]] || status=1
}

for part in "$@"; do
  case $part in
  tests*)
    workers=()
    "$python" -c 'import xdist' 2>/dev/null && workers=(-n 6)
    # Only files with GPU tests are collected: the others import packages that a GPU machine may lack.
    mapfile -t files < <(grep -rlzE --include='test_*.py' \
      'mark\.gpu|def test_\w+\([^)]*\b(device|backend)\b' "${part/-//}")
    if [[ ${#files[@]} == 0 ]]; then
      echo "== $part: no GPU tests there"
      status=1
      continue
    fi
    logged "$python" -m pytest -v -m gpu --continue-on-collection-errors "${workers[@]}" "${files[@]}"
    ;;
  translator)
    logged "$python" -m pytest -v tests/runtime/ptx
    ;;
  extensions)
    logged "$python" -m pytest -v tests/cpp_extension
    ;;
  memcheck | racecheck)
    # Torch's caching allocator would hide an overrun inside one of its large blocks.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 logged compute-sanitizer --tool "$part" --error-exitcode 1 \
      "$python" -m rtkernels check cuda
    ;;
  bench-*)
    logged "$python" -m rtkernels bench "${part#bench-}" --device cuda --seconds 0.2 --json "$out/$part.json"
    ;;
  tune)
    RTKERNELS_TUNING=$out/tuning.json logged "$python" -m rtkernels tune --seconds 360
    ;;
  esac
done
exit $status
