"""Compares what our sources declare under HIP's names with HIP's own headers and library.

    hip_declarations.py INCLUDE_FOLDER LIBRARY SOURCE...

A source is a file or a folder, or several with commas between.

It reads Rust's constants, type aliases, `repr(C)` structs and signatures, and has the C compiler
assert what must be true of each. A function that a source names in a string must be in the library.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

NAME = r"(?:hip[A-Z]|HIP_|HSA_)\w+"
HEADERS = "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n#include <hsa/hsa_ext_amd.h>\n"
PRIMITIVES = {
    **{f"u{bits}": f"uint{bits}_t" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
    **{f"c_{name}": name for name in ("char", "int", "void")},
    **{"c_uint": "unsigned", "usize": "size_t", "f32": "float"},
}
# The emulator shares its code with CUDA's, so it has names of its own for these.
RENAMED = {
    "ALLOCATION_NODE": "hipGraphNodeTypeMemAlloc",
    "AUTO_FREE_ON_LAUNCH": "hipGraphInstantiateFlagAutoFreeOnLaunch",
    "BLOCKING_SYNC": "hipEventBlockingSync",
    "COHERENT": "hipHostMallocCoherent",
    "DEFAULT_DIRECTION": "hipMemcpyDefault",
    "DEVICE_MAP": "hipHostMallocMapped",
    "DISABLE_TIMING": "hipEventDisableTiming",
    "FINE_GRAINED": "hipDeviceMallocFinegrained",
    "GLOBAL": "hipStreamCaptureModeGlobal",
    "HOST_UNCACHED": "hipHostMallocUncached",
    "INTERPROCESS": "hipEventInterprocess",
    "KERNEL_NODE": "hipGraphNodeTypeKernel",
    "LAZY_ENABLE_PEER_ACCESS": "hipIpcMemLazyEnablePeerAccess",
    "LEGACY": "hipStreamLegacy",
    "MOVE": "hipGraphUserObjectMove",
    "NO_DESTRUCTOR_SYNC": "hipUserObjectNoDestructorSync",
    "NON_BLOCKING": "hipStreamNonBlocking",
    "NON_COHERENT": "hipHostMallocNonCoherent",
    "ON_DEVICE": "hipMemLocationTypeDevice",
    "PCIE": "HSA_AMD_LINK_INFO_TYPE_PCIE",
    "PER_THREAD": "hipStreamPerThread",
    "PORTABLE": "hipHostMallocPortable",
    "REGISTER_UNCACHED": "hipExtHostRegisterUncached",
    "RELAXED": "hipStreamCaptureModeRelaxed",
    "SET_DEPENDENCIES": "hipStreamSetCaptureDependencies",
    "UNCACHED": "hipDeviceMallocUncached",
    "WRITE_COMBINED": "hipHostMallocWriteCombined",
    "XGMI": "HSA_AMD_LINK_INFO_TYPE_XGMI",
}
# The major version that brought a name, if some that the backend accepts lack it.
SINCE = {"hipExtHostRegisterUncached": 7, "hipHostMallocUncached": 7}


def split(text: str) -> list[str]:
    """At the commas that no bracket encloses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([<") - (character in ")]>")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def named(text: str) -> list[tuple[str, str]]:
    """The names and types of some fields or arguments."""
    pairs = [re.fullmatch(r"(?s)(?:pub )?(?:r#)?(\w+): (.+)", part) for part in split(text)]
    return [(it[1], it[2]) for it in pairs if it] if all(pairs) else []


def pointee(rust: str) -> str | None:
    found = re.fullmatch(r"\*(?:mut|const) (.+)|(?:Out<|Option<&mut )(.+)>", rust)
    return found and (found[1] or found[2])


class Source:
    """The Rust of one crate."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*|\b[a-z_]+::", "", text)
        self.aliases = dict(re.findall(r"\btype (\w+) = ([^;]+);", text))
        self.constants = [
            (RENAMED.get(name, name), value.replace("_", "").replace("1 <<", "1u <<"))
            for name, value in re.findall(r"\bconst (\w+): [^=]+= ([^;]+);", text)
            if name in RENAMED or re.fullmatch(NAME, name)
        ]
        self.constants += [(name, it) for it, name in re.findall(rf'(\d+), c"({NAME})"', text)]
        structs = re.findall(r"repr\(C.*(?:\s*#.*)*\s*(?:pub )?struct (\w+) \{([^}]*)\}", text)
        self.structs = {name: named(fields) for name, fields in structs}
        calls = re.findall(
            rf"(?m)(?:^\s*|fn )({NAME})\(((?:[^()]|\([^()]*\))*)\)\s*(?:;|=>|->)", text
        )
        self.functions = {name: named(it) for name, it in calls if named(it) or not it.strip()}
        declared = re.findall(rf"(?:struct ({NAME})|\b({NAME})\(\s*\w+: )", text)
        read = self.functions.keys() | {name for name, fields in self.structs.items() if fields}
        self.unread = sorted({struct or function for struct, function in declared} - read)

    def c_type(self, rust: str) -> str:
        """One with the same layout."""
        if rust in PRIMITIVES:
            return PRIMITIVES[rust]
        if rust in self.aliases:
            return self.c_type(self.aliases[rust])
        if rust in self.structs:
            fields = (f"{self.c_type(kind)} {name};" for name, kind in self.structs[rust])
            return f"struct {{ {' '.join(fields)} }}"
        if array := re.fullmatch(r"\[(.+); (\d+)\]", rust):
            return f"__typeof__({self.c_type(array[1])}[{array[2]}])"
        if pointee(rust) or 'extern "C" fn' in rust:
            return "void *"
        raise ValueError(f"the type {rust} is unknown")

    def alike(self, rust: str, c: str) -> Iterator[str]:
        yield f"sizeof({self.c_type(rust)}) == sizeof({c})"
        if re.fullmatch(NAME, rust):
            yield f"__builtin_types_compatible_p({rust}, {c})"
        if (target := pointee(rust)) and target != "c_void":
            yield from self.alike(target, f"__typeof__(*({c})0)")

    def conditions(self, prototypes: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
        for name, value in self.constants:
            yield name, f"(uintptr_t){name} == (uintptr_t)({value})"
        for name in filter(re.compile(NAME).fullmatch, [*self.aliases, *self.structs]):
            ours = self.c_type(name)
            yield name, f"sizeof({ours}) == sizeof({name}) && _Alignof({ours}) == _Alignof({name})"
            # Such a name stands for fields that are not read.
            for field, kind in (it for it in self.structs.get(name, []) if it[0][0] != "_"):
                where, member = f"{name}.{field}", f"(({name} *)0)->{field}"
                yield where, f"offsetof({ours}, {field}) == offsetof({name}, {field})"
                yield from ((where, it) for it in self.alike(kind, f"__typeof__({member})"))
        for name, arguments in self.functions.items():
            theirs = prototypes.get(name)
            yield (
                f"{name}.arguments",
                str(int(theirs is not None and len(theirs) == len(arguments))),
            )
            for (argument, kind), c in zip(arguments, theirs or [], strict=False):
                yield from ((f"{name}.{argument}", it) for it in self.alike(kind, c))


def compile_c(include: Path, text: str, *options: str) -> str:
    """Gives the compiler's errors."""
    command = ["cc", "-xc", "-", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__", "-isystem"]
    ended = subprocess.run(
        [*command, str(include), *options], input=HEADERS + text, capture_output=True, text=True
    )
    errors = "\n".join(line for line in ended.stderr.splitlines() if "error" in line)
    return errors or ended.stderr if ended.returncode else ""


def read_prototypes(include: Path) -> dict[str, list[str]]:
    """The types of each function's arguments, as the compiler lists them."""
    with tempfile.NamedTemporaryFile("r") as listing:
        if errors := compile_c(include, "", "-aux-info", listing.name):
            raise ValueError(errors)
        found = re.findall(rf"extern .*?({NAME}) \((.*)\);", Path(listing.name).read_text())
    return {
        name: [it for it in split(types) if it not in ("void", "/* ??? */")]
        for name, types in found
    }


def compare(include: Path, exports: set[str], texts: Iterable[str]) -> tuple[list[str], list[int]]:
    """The differences, and how many items each text has."""
    problems, counts, prototypes = [], [], read_prototypes(include)
    for text in texts:
        source = Source(text)
        functions = {*source.functions, *re.findall(r'[(=] ?"(hip(?!Error)[A-Z]\w+)"', text)}
        functions.update(re.findall(r'"HIP", "(\w+)"', text))
        problems += [f"the library lacks {name}" for name in sorted(functions - exports)]
        problems += [f"the declaration of {name} cannot be read" for name in source.unread]
        conditions = list(source.conditions(prototypes))
        asserts = "".join(
            f"#if HIP_VERSION_MAJOR >= {SINCE.get(what, 0)}\n"
            f'_Static_assert({it}, "{what}");\n#endif\n'
            for what, it in conditions
        )
        problems += compile_c(include, asserts).splitlines()
        counts.append(len(functions | {what.split(".")[0] for what, _ in conditions}))
    return problems, counts


def read(source: Path) -> str:
    paths = map(Path, str(source).split(","))
    files = (it for path in paths for it in (path.rglob("*.rs") if path.is_dir() else [path]))
    return "".join(it.read_text() for it in sorted(files))


def main() -> None:
    include, library, *sources = map(Path, sys.argv[1:])
    listed = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    exports = set(re.findall(rf" ({NAME})", listed))
    problems, counts = compare(include, exports, map(read, sources))
    for source, count in zip(sources, counts, strict=True):
        print(f"{source}: {count} names")
        if not count:
            problems.append(f"nothing was found in {source}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
