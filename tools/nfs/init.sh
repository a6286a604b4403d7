#!/bin/busybox sh
# A guest's first process. Its root is the host's, read-only, under a layer in memory.
# The kernel's command line sets $name, $address, $python and $tools.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /host /layer /guest
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module" || true; done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work guest /guest
mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount -t devtmpfs dev /guest/dev
mount -t tmpfs run /guest/run
mount -t tmpfs mnt /guest/mnt

hostname "$name"
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up

exec switch_root /guest /bin/bash "$tools/services.sh"
