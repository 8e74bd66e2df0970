//! Two hosts and the cable between them. They are namespaces of their own, so no packet leaves.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::scenario::Cut;

pub const INTERFACE: &str = "cable";

/// A process that holds a network namespace until its input ends.
struct Host(Child);

impl Host {
    /// `command` ends with the options of `unshare`.
    fn new(mut command: Command) -> io::Result<Self> {
        command.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut output = child.stdout.take().expect("it is piped");
        let host = Self(child);
        output.read_exact(&mut [0]).map(|()| host)
    }

    fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--user", "--net", "--preserve-credentials", "--target"]);
        command.arg(self.0.id().to_string());
        command
    }

    fn run(&self, script: &str) -> io::Result<()> {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        let status = self.enter().args(["timeout", "20", "sh", "-ec", &script]).status()?;
        status
            .success()
            .then_some(())
            .ok_or_else(|| io::Error::other(format!("{script}: {status}")))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Network([Host; 2]);

impl Network {
    pub fn new() -> io::Result<Self> {
        let mut unshare = Command::new("unshare");
        unshare.arg("--map-root-user");
        let first = Host::new(unshare)?;
        let mut unshare = first.enter();
        unshare.arg("unshare");
        let second = Host::new(unshare)?;
        let far = second.0.id();
        first
            .run(&format!("ip link add {INTERFACE} type veth peer name {INTERFACE} netns {far}"))?;
        let hosts = [first, second];
        for (number, host) in (1..).zip(&hosts) {
            host.run(&format!(
                "ip address add 10.0.0.{number}/24 dev {INTERFACE}
                 ip link set lo up; ip link set {INTERFACE} up"
            ))?;
        }
        // The kernel notes a carrier up to a second late.
        let wait =
            format!("until ip link show {INTERFACE} | grep -q 'state UP'; do sleep .02; done");
        hosts.iter().try_for_each(|host| host.run(&wait))?;
        Ok(Self(hosts))
    }

    /// The process whose namespaces are those of a host.
    pub fn host(&self, is_far: bool) -> u32 {
        self.0[usize::from(is_far)].0.id()
    }

    /// Resets and ICMP still pass, as they would come from the firewall itself.
    pub fn cut(&self, cut: Cut) -> io::Result<()> {
        let rule = match cut {
            Cut::Drop => "drop",
            Cut::Reset => "tcp flags & rst == 0 reject with tcp reset",
            Cut::Reject => "meta l4proto tcp reject",
        };
        self.0.iter().try_for_each(|host| {
            host.run(&format!(
                "nft 'add table ip cut; add chain ip cut in {{ type filter hook input priority 0; }};
                      add rule ip cut in iifname {INTERFACE} {rule}'"
            ))
        })
    }
}

/// Moves this process, which must have one thread, to a host.
pub fn enter(host: u32) -> io::Result<()> {
    let open = |name| File::open(format!("/proc/{host}/ns/{name}"));
    let (user, net) = (open("user")?, open("net")?);
    move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
    Ok(move_into_link_name_space(net.as_fd(), Some(LinkNameSpaceType::Network))?)
}
