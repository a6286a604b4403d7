#!/usr/bin/env bash
# Starts a guest's NFS services. A client then takes orders from the host.
set -ex
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
printf '127.0.0.1 localhost\n10.0.0.1 server\n10.0.0.2 a\n10.0.0.3 b\n' >/etc/hosts
echo 'hosts: files' >/etc/nsswitch.conf

mkdir -p /run/rpcbind /run/rpc_pipefs
mount -t rpc_pipefs pipefs /run/rpc_pipefs
rpcbind
rpc.statd --no-notify

if [[ $name == server ]]; then
    mkdir /mnt/export
    mount /dev/vda /mnt/export
    mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -i -o rw,sync,fsid=0,no_subtree_check,no_root_squash 10.0.0.0/24:/mnt/export
    nfsdcld -p /run/rpc_pipefs
    rpc.mountd
    echo 10 >/proc/sys/fs/nfs/nlm_grace_period
    rpc.nfsd --lease-time 10 --grace-time 10 8
    echo '{"job": 0, "result": "ready"}' >/dev/vport*
    exec sleep infinity
fi
exec "$python" -B "$tools/client.py"
