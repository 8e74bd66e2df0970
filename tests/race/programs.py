"""Installing the libraries, building the timing loops, and the commands that start them."""

import functools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
ROOT = SOURCES.parent.parent
FOLDER = ROOT / "target" / "race"
DEADLINE_SECONDS = 900
COMPILER = ["cc", "-O2", "-Wall", "-Wextra", "-Werror"]
# Every library runs with its default settings.
SETTINGS = ("ANYCCL_", "OMPI_", "MPICH_", "MPIR_CVAR_", "I_MPI_", "GLOO_", "CCL_", "UCC_", "UCX_")

Command = Sequence[str | Path]


def run(command: Command, may_fail: bool = False, **variables: str) -> str:
    """Gives the command's output. Past the deadline, or on Ctrl-C, ends all that it started."""
    inherited = {name: it for name, it in os.environ.items() if not name.startswith(SETTINGS)}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        env=inherited | variables,
        start_new_session=True,
    ) as process:
        words = " ".join(map(str, command[:12]))
        try:
            output, _ = process.communicate(timeout=DEADLINE_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGTERM)
            sys.exit(f"ci/race: stopped {words}")
    if process.returncode != 0 and not may_fail:
        sys.exit(f"ci/race: status {process.returncode} from {words}")
    return output


@functools.cache
def prefix_of(library: str) -> Path:
    if library != "anyccl":
        return Path(run([ROOT / "ci" / "peer", library]).strip())
    run([ROOT / "ci" / "install", FOLDER / "prefix"])
    return FOLDER / "prefix"


def commit_named(name: str) -> str:
    words = ["rev-parse", "--verify", "--short=12", "--end-of-options", f"{name}^{{commit}}"]
    return run(["git", "-C", ROOT, *words]).strip()


def prefix_at(commit: str | None) -> Path:
    """A commit's build, which is kept, or else the working tree's."""
    if commit is None:
        return prefix_of("anyccl")
    prefix, source = FOLDER / "commits" / commit, FOLDER / "commits" / f"{commit}-source"
    if not prefix.exists():
        shutil.rmtree(source, ignore_errors=True)
        source.mkdir(parents=True)
        run(["git", "-C", ROOT, "archive", "--output", source / "source.tar", commit])
        run(["tar", "-C", source, "-xf", source / "source.tar"])
        run(["env", "-u", "CARGO_TARGET_DIR", source / "ci" / "install", source / "prefix"])
        # Last, so that a build that was stopped is not taken for a whole one.
        (source / "prefix").rename(prefix)
        shutil.rmtree(source)
    return prefix


def compile_c(name: str, sources: list[str], library: Path, flags: Command = ()) -> Path:
    program, folder = FOLDER / name, library.parent
    link: Command = [f"-I{folder.parent}/include", library, f"-Wl,-rpath,{folder}"]
    paths = [SOURCES / source for source in sources]
    run([*COMPILER, "-o", program, *paths, *flags, *link])
    return program


def anyccl_command(
    *words: str | Path, transport: str = "shm", commit: str | None = None
) -> Command:
    settings = ["ANYCCL_BACKEND=host", f"ANYCCL_TRANSPORT={transport}", "ANYCCL_IFNAME=lo"]
    return ["env", *settings, prefix_at(commit) / "bin" / "anyccl", *words]


@functools.cache
def anyccl(ranks: int, transport: str = "shm", commit: str | None = None) -> Command:
    library = prefix_at(commit) / "lib" / "libanyccl.so"
    # Otherwise LD_LIBRARY_PATH could give two builds the same library.
    flags = ["-Wl,--disable-new-dtags"]
    loop = compile_c(commit or "anyccl", ["loop.c", "with_anyccl.c"], library, flags)
    return anyccl_command("run", "-n", str(ranks), "--", loop, transport=transport, commit=commit)


def rust() -> Command:
    library = ROOT / "target" / "release" / "libanyccl_race.so"
    # Beside the packages of ci/install, it uses the crates that were built for those.
    names = "race", "ffi", "cli", "cuda-plugin", "rocm-plugin", "xpu-plugin"
    build = ["cargo", "build", "--quiet", "--release", *(f"-panyccl-{it}" for it in names)]
    run([*build, f"--manifest-path={ROOT}/Cargo.toml", f"--target-dir={ROOT}/target"])
    loop = compile_c("rust", ["loop.c", "with_rust.c"], library)
    return anyccl_command("run", "-n", "2", "--", loop)


@functools.cache
def growth_program() -> Path:
    return compile_c("growth", ["growth.c"], prefix_of("anyccl") / "lib" / "libanyccl.so")


def bare_loops() -> Command:
    library = prefix_of("anyccl") / "lib" / "libanyccl.so"
    loop = compile_c("shared", ["shared.c"], library, ["-O3", "-march=native"])
    return anyccl_command("run", "-n", "2", "--", loop)


@functools.cache
def pytorch(peer: str) -> Command:
    tools = Path(run([ROOT / "ci" / "wheel", "--install", peer]).strip()) / "bin"
    # DeepSpeed compiles its all-reduce, with the ninja that is there.
    settings = [f"PATH={tools}:{os.environ['PATH']}", f"TORCH_EXTENSIONS_DIR={FOLDER}/extensions"]
    exchange = FOLDER / "exchange.so"
    run([*COMPILER, "-shared", "-fPIC", "-o", exchange, SOURCES / "exchange.c"])
    settings += ["GLOO_SOCKET_IFNAME=lo", f"RACE_EXCHANGE={exchange}"]
    loop: Command = ["env", *settings, tools / "python", SOURCES / "torch_loop.py"]
    return anyccl_command("run", "-n", "2", "--", *loop)


def physical_cores() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})


@functools.cache
def isolation() -> Command:
    """A network namespace for a launcher, which listens on every interface whatever it is told."""
    command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if subprocess.run(["env", *command, "true"], check=False, timeout=60).returncode == 0:
        return command
    print("ci/race: with no network namespace, launchers listen beyond loopback", file=sys.stderr)
    return []


@functools.cache
def open_mpi(ranks: int, transport: str = "shm", peer: str = "openmpi") -> Command:
    prefix = prefix_of(peer)
    loop = compile_c(peer, ["loop.c", "with_mpi.c"], prefix / "lib" / "libmpi.so.40")
    # Its data and its launcher stay off the network.
    carriers = {"shm": "self,sm", "tcp": "self,tcp"}[transport]
    flags = ["--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", carriers]
    flags += ["--mca", "osc", "sm"]
    flags += ["--mca", "btl_tcp_if_include", "lo", "--prtemca", "if_include", "lo"]
    if peer == "ucc":
        flags += ["--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100"]
        flags += ["-x", "UCX_TLS=self,sm"]
    # It counts physical cores, and refuses more ranks than that unless it is told otherwise.
    if ranks > len(os.sched_getaffinity(0)):
        flags.append("--oversubscribe")
    elif ranks > physical_cores():
        flags.append("--use-hwthread-cpus")
    return [*isolation(), prefix / "bin" / "mpirun", *flags, "-n", str(ranks), loop]


@functools.cache
def mpich(ranks: int) -> Command:
    prefix = prefix_of("mpich")
    loop = compile_c("mpich", ["loop.c", "with_mpi.c"], prefix / "lib" / "libmpi.so.12")
    # It opens its network module even on one host. The others bind ranks by default.
    settings = ["FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "UCX_TLS=self,sm"]
    flags = ["-launcher", "fork", "-hosts", "localhost", "-iface", "lo", "-n", str(ranks)]
    if ranks <= len(os.sched_getaffinity(0)):
        flags += ["-bind-to", "core" if ranks <= physical_cores() else "hwthread"]
    return [*isolation(), "env", *settings, prefix / "bin" / "mpiexec", *flags, loop]


def under_intel_mpi(ranks: int, loop: Path, *settings: str) -> Command:
    prefix = prefix_of("intel")
    settings += "I_MPI_FABRICS=shm", f"I_MPI_ROOT={prefix}", f"LD_LIBRARY_PATH={prefix}/lib"
    flags = ["-bootstrap", "fork", "-iface", "lo", "-n", str(ranks)]
    return [*isolation(), "env", *settings, prefix / "bin" / "mpiexec.hydra", *flags, loop]


def with_intel_mpi(name: str, source: str, flags: Command = ()) -> Path:
    # Its run-time wheel has no header, and it keeps to MPICH's binary interface.
    flags = [f"-I{prefix_of('mpich')}/include", *flags]
    return compile_c(name, ["loop.c", source], prefix_of("intel") / "lib" / "libmpi.so.12", flags)


@functools.cache
def intel_mpi(ranks: int) -> Command:
    return under_intel_mpi(ranks, with_intel_mpi("intel", "with_mpi.c"))


@functools.cache
def oneccl(ranks: int) -> Command:
    prefix = prefix_of("oneccl")
    flags: Command = ["-isystem", prefix / "include", prefix / "lib" / "libccl.so.1", "-lstdc++"]
    loop = with_intel_mpi("oneccl", "with_oneccl.cpp", flags)
    return under_intel_mpi(ranks, loop, "CCL_KVS_IFACE=lo", "CCL_LOG_LEVEL=error")


Peers = dict[str, Callable[[int], Command]]
MPIS: Peers = {"Open MPI": open_mpi, "MPICH": mpich, "Intel MPI": intel_mpi}


@functools.cache
def all_peers() -> Peers:
    peers = MPIS | {"oneCCL": oneccl}
    if shutil.which("micromamba"):
        return peers | {"UCC": functools.partial(open_mpi, peer="ucc")}
    print("SKIPPED: UCC, which needs micromamba", file=sys.stderr)
    return peers
