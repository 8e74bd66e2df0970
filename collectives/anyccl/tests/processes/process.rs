//! Running a test again in a process of its own.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};

const ROLE: &str = "TEST_PROCESS_ROLE";
/// Tells what a process says from what the test harness does.
const MARK: &str = "says: ";
const LIFETIME_SECONDS: u32 = 120;

/// What this process was started to do, unless it is the test itself.
pub fn role() -> Option<String> {
    let role = std::env::var(ROLE).ok()?;
    // SAFETY: it only sets a timer, whose signal ends a process that hangs.
    unsafe { libc::alarm(LIFETIME_SECONDS) };
    Some(role)
}

/// Runs `body` in a process that does nothing else.
pub fn alone(body: impl FnOnce()) {
    if role().is_none() {
        return assert_eq!(Process::start("alone").hear(), "passed");
    }
    body();
    say("passed");
}

pub fn say(line: impl std::fmt::Display) {
    println!("{MARK}{line}");
}

/// The present test, in another process, which is killed when this is dropped.
pub struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(role: &str) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(ROLE, role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, lines }
    }

    /// The next thing that it says.
    pub fn hear(&mut self) -> String {
        let said = self.lines.find_map(|line| Some(line.ok()?.split_once(MARK)?.1.to_owned()));
        said.expect("the process ended without a word")
    }

    /// Ends its [`linger`].
    pub fn release(&mut self) {
        self.child.stdin = None;
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        unsafe {
            let child = self.child.id() as libc::pid_t;
            assert_eq!(libc::kill(child, signal), 0);
            // Its threads run on for a moment.
            if signal == libc::SIGSTOP {
                assert_eq!(libc::waitpid(child, &mut 0, libc::WUNTRACED), child);
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Waits until the test releases this process, or ends.
pub fn linger() {
    let _ = std::io::stdin().read_line(&mut String::new());
}
