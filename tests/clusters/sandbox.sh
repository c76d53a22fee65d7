#!/usr/bin/env bash
# For a check to source. It starts the check again in namespaces of its own, where loopback is the
# only network. Every process, mount and interface that the check makes goes when it ends.

if [[ $$ != 1 ]]; then
  if ((EUID != 0)); then
    echo "error: $0 makes namespaces, so run it as root" >&2
    exit 2
  fi
  exec unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc "$0" "$@"
fi

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
python=${PYTHON:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/venv/bin/python}
if [[ ! -x $python ]]; then
  echo "error: there is no $python; run tests/setup first, or set PYTHON" >&2
  exit 2
fi
# shellcheck disable=SC2034  # The checks use it.
pytest=("$python" -m pytest -p no:cacheprovider)

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
export TMPDIR=/run/tmp
mkdir "$TMPDIR"
ip link set lo up
