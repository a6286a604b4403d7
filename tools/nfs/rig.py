"""Boots an NFS server and two clients under QEMU, and passes jobs to the clients."""

import gzip
import itertools
import json
import lzma
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
BRIDGE = "nfs0"
MODULES = (
    "virtio_pci virtio_net virtio_blk virtio_console virtio_rng 9pnet_virtio 9p overlay "
    "crc32c_generic ext4 nfsd nfsv3 nfsv4"
)
PATIENCE = 300


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


class Guest:
    def __init__(self, work, name, number, *extra):
        tap = f"tap-{name}"
        run("ip", "tuntap", "add", tap, "mode", "tap")
        run("ip", "link", "set", tap, "master", BRIDGE, "up")
        facts = f"name={name} address=10.0.0.{number} python={sys.executable} tools={HERE}"
        options = {
            "-accel": "tcg",
            "-m": "768",
            "-display": "none",
            "-kernel": next((work / "kernel/boot").glob("vmlinuz-*")),
            "-initrd": work / "initramfs.gz",
            "-append": f"console=ttyS0 quiet panic=-1 mitigations=off {facts}",
            "-serial": f"file:{work}/{name}.log",
            "-virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,"
            "multidevs=remap",
            "-netdev": f"tap,id=net,ifname={tap},script=no,downscript=no",
            "-chardev": "stdio,id=jobs,signal=off",
        }
        devices = [
            f"virtio-net-pci,netdev=net,mac=52:54:00:00:00:0{number},romfile=",
            "virtio-rng-pci",
            "virtio-serial-pci",
            "virtserialport,chardev=jobs",
        ]
        pairs = [*options.items(), *(("-device", device) for device in devices)]
        self.name = name
        self.process = subprocess.Popen(
            ["qemu-system-x86_64", "-nodefaults", "-no-reboot", *itertools.chain(*pairs), *extra],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._answers = defaultdict(Future)
        self._numbers = itertools.count(1)
        self.ready = self._answers[0]
        threading.Thread(target=self._listen, daemon=True).start()

    def start(self, action, **arguments):
        """Runs a function of client.py in a new process of the guest."""
        job = next(self._numbers)
        answer = self._answers[job]
        print(json.dumps([job, action, arguments]), file=self.process.stdin, flush=True)
        return answer

    def call(self, action, **arguments):
        return self.start(action, **arguments).result(PATIENCE)

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listen(self):
        for line in self.process.stdout:
            message = json.loads(line)
            answer = self._answers[message["job"]]
            if "error" in message:
                answer.set_exception(RuntimeError(f"on {self.name}: {message['error']}"))
            else:
                answer.set_result(message["result"])
        for answer in list(self._answers.values()):
            if not answer.done():
                answer.set_exception(RuntimeError(f"{self.name} stopped: see {self.name}.log"))


@contextmanager
def clients(work):
    """Two booted clients of one server. They are all killed at the end."""
    if "lo" not in (names := {name for _, name in socket.if_nameindex()}) or run("ip", "route"):
        sys.exit(f"This needs a network namespace of its own, not {names}. Run tools/test-nfs.")
    _make_initramfs(work)
    disk = work / "export.img"
    disk.unlink(missing_ok=True)
    run("mkfs.ext4", "-q", "-N", "100000", disk, "1G")
    run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
    drive = ("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe")
    with ExitStack() as stack:
        stack.callback(disk.unlink)
        guests = []
        for arguments in (("server", 1, *drive), ("a", 2), ("b", 3)):
            guests.append(Guest(work, *arguments))
            stack.callback(guests[-1].kill)
        for guest in guests:
            guest.ready.result(2 * PATIENCE)
        yield guests[1:]


def _make_initramfs(work):
    kernel = work / "kernel"
    (version,) = os.listdir(kernel / "lib/modules")
    needs = run("modprobe", "-d", kernel, "-S", version, "--show-depends", "-a", *MODULES.split())
    lines = (line.split() for line in needs.decode().splitlines())
    modules = dict.fromkeys(Path(words[1]) for words in lines if words[0] == "insmod")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "bin").mkdir()
        (root / "modules").mkdir()
        shutil.copy(shutil.which("busybox"), root / "bin/busybox")
        shutil.copy(HERE / "init.sh", root / "init")
        (root / "init").chmod(0o755)
        for order, module in enumerate(modules):
            data = module.read_bytes()
            plain = lzma.decompress(data) if module.suffix == ".xz" else data
            (root / f"modules/{order:02}.ko").write_bytes(plain)
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        archive = run("cpio", "-o", "-H", "newc", "--quiet", cwd=root, input=names.encode())
    (work / "initramfs.gz").write_bytes(gzip.compress(archive, compresslevel=1))
