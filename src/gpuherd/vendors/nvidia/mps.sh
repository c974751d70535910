#!/bin/sh
# Starts or stops one GPU's MPS control daemon. It runs on the node, and lies in that daemon's directory.
#
#   start ROOT PROGRAM [FLAG]   start PROGRAM under ROOT, where it outlives the agent's container
#   stop                        undo the mount that `start` has made
set -eu
here=$(dirname "$0")

start() {
    [ -x "$1$2" ] || { echo "the agent cannot reach $1$2 on the node; it needs hostPID" >&2 && exit 1; }
    if [ "$(stat -c %d "$here")" = "$(stat -c %d "$here/shm")" ]; then
        mount -t tmpfs -o nosuid,nodev,noexec,mode=1777 gpuherd-mps "$here/shm"
    fi
    # The runtime kills all that is left in a container's cgroup.
    if [ -e /sys/fs/cgroup/cgroup.procs ]; then
        echo $$ >/sys/fs/cgroup/cgroup.procs
    else
        for hierarchy in /sys/fs/cgroup/*/cgroup.procs; do echo $$ >"$hierarchy" || :; done
    fi
    # As a slave, the mount namespace does not hold on to the volumes of pods that end.
    setsid unshare --mount --propagation slave /bin/sh "$0" run "$@" </dev/null >"$here/log" 2>&1 &
    echo $!
}

# The server and its clients must find the same files at the same paths.
run() {
    root=$1 program=$2 && shift 2
    mount -t tmpfs tmp "$root/tmp"
    mkdir -m 755 "$root/tmp/nvidia-mps"
    mount --bind "$here/pipe" "$root/tmp/nvidia-mps"
    mount --bind "$here/shm" "$root/dev/shm"
    export LD_LIBRARY_PATH="$LIBRARIES" PATH="$PATH:${program%/*}" # the daemon finds its server by PATH
    exec chroot "$root/" "$program" -f "$@"
}

stop() {
    umount -l "$here/shm"
}

"$@"
