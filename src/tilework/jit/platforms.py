"""What an operating system asks of generated code: an object format, and a way to call."""

from typing import NamedTuple

from tilework.jit.host import HOST_ARCHITECTURE


class Platform(NamedTuple):
    triple: str
    convention: str = "ccc"
    attributes: str = ""
    features: tuple[str, ...] = ()


def platform_of(architecture: str, system: str) -> Platform:
    """`architecture` is empty for the host's, and `system` is spelt as in `sys.platform`."""
    architecture = architecture or HOST_ARCHITECTURE
    if system == "darwin":
        return Platform(f"{architecture}-apple-macosx11")
    elf = Platform(f"{architecture}-unknown-linux-gnu")
    if system != "win32":
        return elf
    # Windows grows a stack one page at a time. Code for its own triple would have to call its `__chkstk`.
    probing = elf._replace(attributes='"probe-stack"="inline-asm"')
    if architecture == "x86_64":
        return probing._replace(convention="win64cc")
    return probing._replace(features=("reserve-x18",))
