"""What differs between the machines that tests run on."""

import ctypes
import mmap
import os
import sys
from dataclasses import replace
from functools import cache

from gemmsmith.cpu.target import AVX2, host

ALDER_LAKE = replace(AVX2, cpu="alderlake", features=(*AVX2.features, "+avxvnni"))


@cache
def has(thing):
    """`pytest.mark.needs` takes a system, "posix", "x86", "arm", or a feature of the CPU."""
    machine = host()
    kinds = machine.system, os.name, "x86" if machine.is_x86 else "arm"
    return thing in kinds or machine.has(thing)


def has_byte_dots():
    return has("ssse3") or has("dotprod")


def lacks(item):
    return [x for mark in item.iter_markers("needs") for x in mark.args if not has(x)]


def unreserved(nbytes):
    """Memory that costs nothing until it is touched, where the system has such a thing."""
    no_reserve = {"linux": 0x4000, "darwin": 0x40}.get(sys.platform)
    return mmap.mmap(-1, nbytes, *([mmap.MAP_PRIVATE | no_reserve] if no_reserve else []))


def open_to_all(folder, entries="(A;OICI;FA;;;WD)"):
    """Let anyone write there. On Windows, give it these entries beside the administrators'."""
    if os.name == "posix":
        return folder.chmod(0o777)
    advapi32, descriptor = ctypes.windll.advapi32, ctypes.c_void_p()
    convert = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert convert(f"D:P(A;OICI;FA;;;BA){entries}", 1, ctypes.byref(descriptor), None)
    assert advapi32.SetFileSecurityW(str(folder), 4, descriptor)
