"""Who may write to a file or folder on Windows, where its mode means nothing."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_void_p
from functools import cache

assert sys.platform == "win32"

advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)

_OWNER, _ACL = 0x1, 0x4
_TOKEN_USER, _OWN_TOKEN = 1, c_void_p(-4)
_ALLOWS = 0, 9
"""The kinds of entry that grant access to a file, always or on a condition."""
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x1000_0000 | 0x4000_0000
"""To write or add files, delete them or it, change its list or its owner, or do anything."""
_TRUSTED = {(5, 18), (5, 32, 544), (3, 0), (3, 4)}
"""The system, the administrators, and two names for a file's owner."""
_APP_CONTAINER = 15
"""What is granted under this authority only narrows the user's own rights."""

Sid = tuple[int, ...]


def is_private(folder: str) -> bool:
    content = _descriptor(folder, _OWNER | _ACL)
    owner, acl = struct.unpack_from("<4x I 8x I", content)
    if not (owner and acl):  # With no list, as on FAT, anyone may do anything.
        return False
    writers = {_sid(content, owner), *_writers(content, acl)} - _TRUSTED - {_user()}
    return all(sid[0] == _APP_CONTAINER for sid in writers)


def make_private(folder: str) -> None:
    """It names the user. `os.mkdir` names the owner, which in an elevated prompt is a group."""
    user, descriptor = "-".join(map(str, ("S-1", *_user()))), c_void_p()
    entries = "".join(f"(A;OICI;FA;;;{name})" for name in ("SY", "BA", user))
    parse = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(parse(f"D:P{entries}", 1, byref(descriptor), None))
    try:
        attributes = (c_void_p * 3)(24, descriptor, 0)  # A SECURITY_ATTRIBUTES
        _check(kernel32.CreateDirectoryW(folder, attributes))
    finally:
        kernel32.LocalFree(descriptor)


def copy_list(source: str, path: str) -> None:
    _check(advapi32.SetFileSecurityW(path, _ACL, _descriptor(source, _ACL)))


def _descriptor(path: str, parts: int) -> bytes:
    descriptor, size = ctypes.create_string_buffer(1 << 17), c_uint32()
    _check(advapi32.GetFileSecurityW(path, parts, descriptor, len(descriptor), byref(size)))
    return descriptor.raw


def _writers(content: bytes, acl: int) -> Iterator[Sid]:
    """Entries that only the folder's files inherit count too."""
    (count,), entry = struct.unpack_from("<4x H", content, acl), acl + 8
    for _ in range(count):
        kind, size, rights = struct.unpack_from("<B x H I", content, entry)
        if kind in _ALLOWS and rights & _WRITING:
            yield _sid(content, entry + 8)
        entry += size


def _sid(content: bytes, offset: int) -> Sid:
    """S-1-5-18 is (5, 18)."""
    count, authority = content[offset + 1], int.from_bytes(content[offset + 2 : offset + 8], "big")
    return authority, *struct.unpack_from(f"<{count}I", content, offset + 8)


@cache
def _user() -> Sid:
    user, size = ctypes.create_string_buffer(256), c_uint32()
    _check(advapi32.GetTokenInformation(_OWN_TOKEN, _TOKEN_USER, user, len(user), byref(size)))
    (address,) = struct.unpack_from("<Q", user)
    return _sid(user.raw, address - ctypes.addressof(user))


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
