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
# Every library runs with its default settings.
SETTINGS = ("ANYCCL_", "OMPI_", "MPICH_", "MPIR_CVAR_", "I_MPI_", "GLOO_")

Command = Sequence[str | Path]


def run(command: Command, **variables: str) -> str:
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
    if process.returncode != 0:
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
    run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, *paths, *flags, *link])
    return program


def anyccl_command(
    *words: str | Path, transport: str = "shm", commit: str | None = None
) -> Command:
    settings = ["ANYCCL_BACKEND=host", f"ANYCCL_TRANSPORT={transport}", "ANYCCL_IFNAME=lo"]
    return ["env", *settings, prefix_at(commit) / "bin" / "anyccl", *words]


def anyccl(ranks: int, transport: str = "shm", commit: str | None = None) -> Command:
    library = prefix_at(commit) / "lib" / "libanyccl.so"
    # Otherwise LD_LIBRARY_PATH could give two builds the same library.
    flags = ["-Wl,--disable-new-dtags"]
    loop = compile_c(commit or "anyccl", ["loop.c", "with_anyccl.c"], library, flags)
    return anyccl_command("run", "-n", str(ranks), "--", loop, transport=transport, commit=commit)


def bare_loops() -> Command:
    library = prefix_of("anyccl") / "lib" / "libanyccl.so"
    loop = compile_c("shared", ["shared.c"], library, ["-O3", "-march=native"])
    return anyccl_command("run", "-n", "2", "--", loop)


def pytorch(peer: str) -> Command:
    tools = Path(run([ROOT / "ci" / "wheel", "--install", peer]).strip()) / "bin"
    # DeepSpeed compiles its all-reduce, with the ninja that is there.
    settings = [f"PATH={tools}:{os.environ['PATH']}", f"TORCH_EXTENSIONS_DIR={FOLDER}/extensions"]
    settings.append("GLOO_SOCKET_IFNAME=lo")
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


def open_mpi(ranks: int, transport: str = "shm") -> Command:
    prefix = prefix_of("openmpi")
    loop = compile_c("openmpi", ["loop.c", "with_mpi.c"], prefix / "lib" / "libmpi.so.40")
    # Its data and its launcher stay off the network.
    carriers = {"shm": "self,sm", "tcp": "self,tcp"}[transport]
    flags = ["--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", carriers]
    flags += ["--mca", "osc", "sm"]
    flags += ["--mca", "btl_tcp_if_include", "lo", "--prtemca", "if_include", "lo"]
    # It counts physical cores, and refuses more ranks than that unless it is told otherwise.
    if ranks > len(os.sched_getaffinity(0)):
        flags.append("--oversubscribe")
    elif ranks > physical_cores():
        flags.append("--use-hwthread-cpus")
    return [*isolation(), prefix / "bin" / "mpirun", *flags, "-n", str(ranks), loop]


def mpich(ranks: int) -> Command:
    prefix = prefix_of("mpich")
    loop = compile_c("mpich", ["loop.c", "with_mpi.c"], prefix / "lib" / "libmpi.so.12")
    # It opens its network module even on one host. The others bind ranks by default.
    settings = ["FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "UCX_TLS=self,sm"]
    flags = ["-launcher", "fork", "-hosts", "localhost", "-iface", "lo", "-n", str(ranks)]
    if ranks <= len(os.sched_getaffinity(0)):
        flags += ["-bind-to", "core" if ranks <= physical_cores() else "hwthread"]
    return [*isolation(), "env", *settings, prefix / "bin" / "mpiexec", *flags, loop]


def intel_mpi(ranks: int) -> Command:
    prefix = prefix_of("intel")
    # Its run-time wheel has no header, and it keeps to MPICH's binary interface.
    header = [f"-I{prefix_of('mpich')}/include"]
    loop = compile_c("intel", ["loop.c", "with_mpi.c"], prefix / "lib" / "libmpi.so.12", header)
    settings = ["I_MPI_FABRICS=shm", f"I_MPI_ROOT={prefix}", f"LD_LIBRARY_PATH={prefix}/lib"]
    flags = ["-bootstrap", "fork", "-iface", "lo", "-n", str(ranks)]
    return [*isolation(), "env", *settings, prefix / "bin" / "mpiexec.hydra", *flags, loop]


MPIS: dict[str, Callable[[int], Command]] = {
    "Open MPI": open_mpi,
    "MPICH": mpich,
    "Intel MPI": intel_mpi,
}
