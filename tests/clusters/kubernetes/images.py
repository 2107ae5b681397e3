"""The test cluster can pull nothing, so its nodes are given three small images."""

import hashlib
import io
import json
import subprocess
import tarfile

BUSYBOX = "lab.local/busybox:1"
HOSTFS = "lab.local/hostfs:1"
"""Empty: its pods mount the machine's /usr."""


def write_images(busybox, path):
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    tools = {f"bin/{applet}": "/busybox" for applet in applets}
    images = {
        "lab.local/pause:1": ({}, ["/busybox", "sleep", "2147483647"]),
        BUSYBOX: (tools, ["sh"]),
        HOSTFS: ({folder: f"usr/{folder}" for folder in ("bin", "sbin", "lib", "lib64")}, ["sh"]),
    }
    manifest = []
    with tarfile.open(path, "w") as archive:
        for number, (tag, (links, command)) in enumerate(images.items()):
            layer = _layer(busybox, links)
            config = {
                "architecture": "amd64",
                "os": "linux",
                "config": {"Cmd": command, "Env": ["PATH=/bin:/usr/bin"]},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
            }
            _add(archive, f"{number}.tar", layer)
            _add(archive, f"{number}.json", json.dumps(config).encode())
            manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": [f"{number}.tar"]})
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def _layer(busybox, links):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as layer:
        _add(layer, "busybox", busybox.read_bytes())
        _add(layer, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(layer, "etc/passwd", b"root:x:0:0::/root:/bin/sh\n")
        for name, target in links.items():
            _add(layer, name, type=tarfile.SYMTYPE, linkname=target)
    return content.getvalue()


def _add(archive, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, io.BytesIO(content))
