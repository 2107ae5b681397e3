"""In a workdir that a group may write to, all that is made there is the group's to write too."""

import os
import stat
from contextlib import suppress
from shlex import quote


def share_if_group_writable(workdir: str) -> None:
    """Only where new files get the workdir's group, and not in a folder such as /tmp."""
    with suppress(OSError):
        found = os.stat(workdir)
        is_inherited = found.st_mode & stat.S_ISGID or found.st_gid == os.getegid()
        if is_inherited and found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP:
            os.umask(os.umask(0o077) & ~0o070)


def sharing_command(workdir: str) -> str:
    """The same for a shell."""
    folder = quote(f"{workdir}/")
    is_shared = f"case $(stat -c %A {folder}) in ?????w??-?) umask g+rwx ;; esac"
    return f"if [ -g {folder} ] || [ -G {folder} ]; then {is_shared}; fi"
