//! Three devices and a host, each with a little memory, on which kernels run side by side.

use std::sync::atomic::AtomicU64;

use emulated_ptx::Module;
use emulated_simt::{Memory, Place, Progress, Region, Scheduler, Traffic};

const WORDS: usize = 1024;
const HOST: usize = 3;

pub struct Devices {
    pub scheduler: Scheduler,
    words: Vec<AtomicU64>,
    order: fastrand::Rng,
}

struct View<'a> {
    words: &'a [AtomicU64],
    device: usize,
}

// SAFETY: it borrows the words, which are cells.
unsafe impl Memory for View<'_> {
    fn resolve(&self, address: u64, _write: bool) -> Option<Region> {
        let home = (address >> 16) as usize;
        let place = match home {
            HOST => Place::Host,
            _ if home == self.device => Place::Device,
            _ => Place::Peer(home),
        };
        let (start, len) = ((home as u64) << 16, 8 * WORDS as u64);
        let host = self.words.get(home * WORDS..)?.as_ptr().cast_mut().cast();
        Some(Region { start, len, host, identity: start.into(), place })
    }
}

/// Spins until `word` is at least `value`.
pub fn wait(word: &str, value: u32) -> String {
    let label: String = word.chars().filter(char::is_ascii_alphanumeric).collect();
    format!(
        "{label}_{value}: nanosleep.u32 1; ld.relaxed.sys.u64 %rd0, [{word}];
         setp.lt.u64 %p0, %rd0, {value}; @%p0 bra {label}_{value};"
    )
}

impl Devices {
    pub fn new(seed: u64) -> Self {
        let words = (0..4 * WORDS).map(|_| AtomicU64::new(0)).collect();
        Self { scheduler: Scheduler::new(seed, 4), words, order: fastrand::Rng::with_seed(seed) }
    }

    /// Runs a block of `threads` for each device and body. A body finds the memory of device 0 at
    /// `%d0`, and so on, and the host's at `%d3`. `%t0` to `%t3` are 16 bytes further on for each thread.
    pub fn run(&mut self, threads: u32, bodies: &[(usize, &str)]) -> Result<Vec<Traffic>, String> {
        let bases: String = (0..4)
            .map(|it| {
                format!("mov.u64 %d{it}, {}; mad.wide.u32 %t{it}, %tid.x, 16, %d{it};", it << 16)
            })
            .collect();
        let launch = |&(device, body): &(usize, &str)| {
            let module = Module::parse(&format!(
                ".version 8.0 .target sm_70 .address_size 64 .entry k() {{
                 .reg .pred %p<2>; .reg .b64 %rd<9>; .reg .b64 %d<4>; .reg .b64 %t<4>;
                 {bases} setp.eq.u32 %p1, %tid.x, 0; {body} }}"
            ));
            let (kernel, view) =
                (module.unwrap().kernel("k").unwrap(), View { words: &self.words, device });
            self.scheduler.launch(&kernel, device, (1, threads), Vec::new(), view).unwrap()
        };
        let mut runs: Vec<_> = bodies.iter().map(launch).collect();
        let mut traffic = vec![None; runs.len()];
        for turn in 0..100_000 {
            // Each begins before any goes on.
            let nth = if turn < runs.len() { turn } else { self.order.usize(..runs.len()) };
            if traffic[nth].is_none()
                && let Progress::Ended(it) = runs[nth].advance().map_err(|it| it.to_string())?
            {
                traffic[nth] = Some(it);
            }
            if traffic.iter().all(Option::is_some) {
                return Ok(traffic.into_iter().flatten().collect());
            }
        }
        Err("it never ends".into())
    }
}
