#!/usr/bin/env bash
# Private hosts with slow links, without root. All of it ends with the processes that use it.
#   link.sh hub RATE COMMAND...   run COMMAND in a private network that has a bridge, 10.77.0.1
#   link.sh host COMMAND...       from there, run COMMAND on a host of its own, 10.77.0.(RANK + 2),
#                                 which sends at RATE: 100mbit, say, or 2.5gbit
#   link.sh probe                 fail if this machine cannot make them
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
role=$1
shift

case $role in
probe)
    RANK=0 exec bash "$0" hub 1gbit sh -c '"$@" || exit' - bash "$0" host true # a host is a child of the hub
    ;;
hub)
    export FOURWAYS_LINK=$1
    shift
    exec unshare -rnm bash "$0" inside-hub "$@"
    ;;
inside-hub)
    ip link set lo up
    ip link add name hub mtu 9000 type bridge
    ip address add 10.77.0.1/24 dev hub
    ip link set hub up
    # torch warns about addresses that have no name. Only this namespace sees the mount.
    names=$(mktemp)
    cat /etc/hosts >"$names"
    for number in $(seq 254); do
        printf '\n%s host-%s' "10.77.0.$number" "$number" "::ffff:10.77.0.$number" "$number"
    done >>"$names"
    mount --bind "$names" /etc/hosts || true
    rm "$names"
    FOURWAYS_HUB=$$ exec "$@"
    ;;
host)
    exec unshare -n bash "$0" inside-host "$@"
    ;;
inside-host)
    ip link set lo up
    ip link add name uplink mtu 9000 type veth peer name "port$$" mtu 9000 netns "$FOURWAYS_HUB"
    nsenter -t "$FOURWAYS_HUB" -n ip link set "port$$" master hub up
    ip address add "10.77.0.$((RANK + 2))/24" dev uplink
    ip link set uplink up
    # A burst of a millisecond, or two packets: more would let small messages through for free.
    burst=$(echo "$FOURWAYS_LINK" | awk '{ b = $0 * (/g/ ? 125000 : /m/ ? 125 : 0); print (b > 20000 ? int(b) : 20000) }')
    tc qdisc add dev uplink root tbf rate "$FOURWAYS_LINK" burst "$burst" limit 16mb
    export GLOO_SOCKET_IFNAME=uplink NCCL_SOCKET_IFNAME=uplink
    # NCCL would otherwise go around the link, through NVLink, PCIe or shared memory.
    export NCCL_NET=Socket NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_NVLS_ENABLE=0
    exec "$@"
    ;;
esac
