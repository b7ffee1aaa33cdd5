"""What goes into an exported folder's Makefile, and its copy of the simulator."""

import shlex
from pathlib import Path

from texpr.targets.platform import Part, Platform


def _setting(part: Part) -> str:
    """What `Part.find` does, for make."""
    places = [f'"{place}"' for place in part.places]
    if part.on_path:
        places.insert(
            0, f'"$(p=$(command -v {Path(part.marker).name}) && p=$(readlink -f "$p") && echo "${{p%/*/*}}")"'
        )
    search = f'for d in {" ".join(places)}; do test -n "$d" -a -f "$d/{part.marker}" && echo "$d" && break; done'
    return f"ifndef {part.variable}\n{part.variable} := $(shell {search.replace('$', '$$')})\nendif"


def _check(part: Part) -> str:
    advice = f"This needs {part.what}: set {part.variable} to the folder that has {part.marker}. Or try make sim."
    found = f'test -n "$({part.variable})" -a -f "$({part.variable})/{part.marker}"'
    return f"\t@{found} || \\\n\t  {{ echo {shlex.quote(advice)} >&2; exit 1; }}"


def makefile_words(platform: Platform) -> dict[str, str]:
    build = platform.build
    words = {
        "PARTS": "\n".join(map(_setting, platform.parts)),
        "CHECKS": "\n".join(map(_check, platform.parts)),
        "COMPILE_KERNELS": build.kernels,
        "COMPILE_HOST": build.host,
        "LINK": build.link,
        "LIBRARIES": build.libraries,
    }
    if platform.standalone is None:
        return words
    simulator = platform.standalone()
    return words | {
        "SIM_SED": shlex.quote(simulator.sed),
        "SIM_KERNEL_FLAGS": shlex.join(simulator.kernel_flags),
        "SIM_HOST_FLAGS": shlex.join(simulator.host_flags),
        "SIM_RUNTIME_FLAGS": shlex.join(simulator.runtime_flags),
        "SIM_LINK_FLAGS": shlex.join(simulator.link_flags),
    }


def simulator_files(platform: Platform) -> dict[str, bytes]:
    folders = platform.standalone().folders if platform.standalone else {}
    return {
        f"{name}/{path.relative_to(folder).as_posix()}": path.read_bytes()
        for name, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".h", ".cc")
    }
