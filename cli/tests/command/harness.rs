//! Running the binary with a deadline, in a clean environment.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_anyccl");
const DEADLINE: Duration = Duration::from_secs(120);

/// Cargo builds it, as a dev-dependency, beside this test.
pub fn host_plugin() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libanyccl_backend_host.so")
}

/// A run of the binary, in a folder of its own.
pub struct Invocation {
    pub command: Command,
    folder: TempDir,
}

/// `words` are split at spaces.
pub fn anyccl(words: &str) -> Invocation {
    program(BINARY, words)
}

pub fn program(name: &str, words: &str) -> Invocation {
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    fs::create_dir(path("tmp")).unwrap();
    let mut command = Command::new(name);
    command
        .args(words.split_whitespace())
        .current_dir(&folder)
        .env_clear()
        .envs(env::var_os("PATH").map(|value| ("PATH", value)))
        .env("HOME", folder.path())
        .env("TMPDIR", path("tmp"))
        .env("ANYCCL_BACKEND", "host")
        .stdin(Stdio::null())
        .stdout(File::create(path("stdout")).unwrap())
        .stderr(File::create(path("stderr")).unwrap());
    Invocation { command, folder }
}

impl Invocation {
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.command.env(name, value.to_string());
        self
    }

    /// Makes a shell script the command that `run` starts.
    pub fn script(mut self, script: &str) -> Self {
        self.command.args(["--", "sh", "-c", script]);
        self
    }

    pub fn start(mut self) -> Running {
        Running { child: self.command.spawn().unwrap(), folder: self.folder }
    }

    pub fn finish(self) -> Finished {
        self.start().finish()
    }
}

/// Dropping it kills the process, and so its ranks.
pub struct Running {
    pub child: Child,
    folder: TempDir,
}

impl Running {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Waits for `count` lines of standard output, each a process id.
    pub fn printed_pids(&self, count: usize) -> Vec<Pid> {
        wait_for("process ids", || self.read("stdout").matches('\n').count() >= count);
        self.read("stdout").lines().map(parse_pid).collect()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn finish(&mut self) -> Finished {
        wait_for("the command to end", || self.child.try_wait().unwrap().is_some());
        Finished {
            status: self.child.wait().unwrap(),
            stdout: self.read("stdout"),
            stderr: self.read("stderr"),
            temporary_files: fs::read_dir(self.path("tmp")).unwrap().count(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub temporary_files: usize,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!((self.status.code(), self.temporary_files), (Some(code), 0), "{self:#?}");
        self
    }

    /// The standard output of a run that succeeded with nothing to complain of.
    #[track_caller]
    pub fn output(self) -> String {
        let finished = self.exits(0);
        assert_eq!(finished.stderr, "");
        finished.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.output()).unwrap()
    }

    /// Checks that the input was refused, in one message that contains `expected`.
    #[track_caller]
    pub fn refuses(self, expected: &str) {
        let Self { stdout, stderr, .. } = self.exits(2);
        let starts_message =
            |line: &&str| line.starts_with("anyccl:") || line.starts_with("error:");
        assert_eq!(stderr.lines().filter(starts_message).count(), 1, "{stderr}");
        assert!(stderr.contains(expected), "{stderr}");
        assert_eq!(stdout, "");
    }
}

#[track_caller]
pub fn wait_for(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !done() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn parse_pid(text: &str) -> Pid {
    Pid::from_raw(text.parse().unwrap()).unwrap()
}

/// A zombie has ended too: a container may have nothing that reaps orphans.
pub fn has_ended(pid: &Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero()));
    status.ok().is_none_or(|status| status.contains("State:\tZ"))
}
