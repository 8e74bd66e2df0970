//! What is counted along the critical path, and on each link.

use std::time::Duration;

use emulated_simt::{Costs, Measurement};

use crate::devices::{Devices, wait};

fn measure_on(devices: &mut Devices, bodies: &[(usize, &str)]) -> Measurement {
    devices.scheduler.reset_path(0, Duration::ZERO);
    devices.run(64, bodies).unwrap();
    devices.scheduler.measurement().unwrap()
}

/// Hops, host reads and system fences, which no schedule may change.
fn costs(bodies: &[(usize, &str)]) -> [u32; 3] {
    let paths =
        [0, 1, 2, 3, 4, 5, 6, 7].map(|seed| measure_on(&mut Devices::new(seed), bodies).path);
    assert_eq!(paths, [paths[0]; 8]);
    let Costs { hops, host_reads, system_fences } = paths[0];
    [hops, host_reads, system_fences]
}

fn signal(word: &str, value: u32) -> String {
    format!("@%p1 st.relaxed.sys.u64 [{word}], {value};")
}

#[test]
fn a_chain_adds_up_and_only_stores_of_other_devices_are_hops() {
    let first = format!("@%p1 fence.acq_rel.sys; {} {}", signal("%d1", 1), wait("%d0", 1));
    let second = format!("{} fence.acq_rel.gpu; {}", wait("%d1", 1), signal("%d1+8", 1));
    let third = format!("{} @%p1 st.release.sys.u64 [%d0], 1;", wait("%d1+8", 1));
    assert_eq!(costs(&[(0, &first), (1, &second), (1, &third)]), [2, 0, 2]);
}

#[test]
fn an_exchange_of_packets_is_one_hop() {
    let exchange = |own, peer| {
        format!("st.relaxed.sys.v2.u64 [%t{peer}], {{1, 1}}; {}", wait(&format!("%t{own}"), 1))
    };
    assert_eq!(costs(&[(0, &exchange(0, 1)), (1, &exchange(1, 0))]), [1, 0, 0]);
}

/// A rank that is behind must not pay for a peer's second count, or for a credit that it can do without.
#[test]
fn only_the_value_that_a_wait_needs_is_charged() {
    let rank = |own: usize| {
        let peers = [(own + 1) % 3, (own + 2) % 3];
        let all = |step: &dyn Fn(usize) -> String| peers.map(step).concat();
        let round = |round| {
            let has_credit = all(&|peer| wait(&format!("%d{own}+{}", 64 + 8 * peer), round - 1));
            let send = all(&|peer| signal(&format!("%d{peer}+{}", 8 * own), round));
            let receive = all(&|peer| wait(&format!("%d{own}+{}", 8 * peer), round));
            let credit = all(&|peer| signal(&format!("%d{peer}+{}", 64 + 8 * own), round + 1));
            [has_credit, send, receive, "bar.sync 0;".into(), credit].concat()
        };
        // Links are two deep, so each starts with a credit.
        let first_credit = all(&|peer| signal(&format!("%d{peer}+{}", 64 + 8 * own), 1));
        [first_credit, round(1), round(2)].concat()
    };
    assert_eq!(costs(&[(0, &rank(0)), (1, &rank(1)), (2, &rank(2))]), [2, 0, 0]);
}

#[test]
fn only_dependent_loads_make_rounds() {
    for (far, one_round) in [(1, [2, 0, 0]), (3, [0, 1, 0])] {
        let (first, second) =
            (format!("ld.u64 %rd1, [%t{far}];"), format!("ld.u64 %rd2, [%t{far}+8];"));
        assert_eq!(costs(&[(0, &format!("{first} {second} st.u64 [%t0], %rd1;"))]), one_round);
        let chased = format!("{first} add.u64 %t{far}, %t{far}, %rd1; {second}");
        assert_eq!(costs(&[(0, &chased)]), one_round.map(|it| 2 * it));
    }
}

#[test]
fn threads_work_side_by_side_until_a_barrier() {
    let fences = |between| format!("@%p1 membar.sys; {between} @!%p1 fence.sc.sys;");
    assert_eq!(costs(&[(0, &fences(""))]), [0, 0, 1]);
    assert_eq!(costs(&[(0, &fences("bar.sync 0;"))]), [0, 0, 2]);
}

#[test]
fn repeating_a_poll_adds_nothing_but_a_new_wait_does() {
    let waits = format!("{} st.relaxed.gpu.u64 [%t0], 1; {}", wait("%d3", 2), wait("%d3", 1));
    assert_eq!(costs(&[(0, &wait("%d3", 2)), (1, &signal("%d3", 2))]), [1, 1, 0]);
    assert_eq!(costs(&[(0, &waits), (1, &signal("%d3", 2))]), [1, 2, 0]);
}

#[test]
fn a_wait_may_repeat_plain_stores() {
    let waits = wait("%d3", 1).replace("nanosleep", "st.u64 [%t0], 1; bar.sync 0; nanosleep");
    assert_eq!(costs(&[(0, &waits), (1, &signal("%d3", 1))]), [1, 1, 0]);
}

#[test]
fn what_was_stored_before_a_reset_costs_nothing() {
    let (devices, waits) = (&mut Devices::new(0), wait("%d0", 1));
    assert_eq!(devices.scheduler.measurement(), None);
    assert_eq!(measure_on(devices, &[(1, &signal("%d0", 1)), (0, &waits)]).path.hops, 1);
    assert_eq!(measure_on(devices, &[(0, &waits)]), Measurement::default());
}

#[test]
fn a_launch_inherits_nothing_from_its_devices_earlier_ones() {
    let devices = &mut Devices::new(0);
    measure_on(devices, &[(0, &format!("membar.sys; {}", signal("%d0", 1)))]);
    devices.run(64, &[(0, &format!("{} membar.sys;", wait("%d0", 1)))]).unwrap();
    assert_eq!(devices.scheduler.measurement().unwrap().path.system_fences, 1);
}

#[test]
fn bytes_are_in_flight_until_one_is_used() {
    let in_flight = |between: &str| {
        let pair = |nth| {
            let (low, high) = (2 * nth + 1, 2 * nth + 2);
            format!("ld.v2.u64 {{%rd{low}, %rd{high}}}, [%t0+{}]; {between}", 1024 * nth)
        };
        let body =
            format!("ld.u64 %rd0, [%d0]; not.b64 %rd0, %rd0; {}", [0, 1, 2, 3].map(pair).concat());
        measure_on(&mut Devices::new(0), &[(0, &body)]).bytes_in_flight
    };
    assert_eq!(in_flight(""), 64);
    assert_eq!(in_flight("mov.b64 %rd0, %rd1;"), 64);
    assert_eq!(in_flight("mov.b64 %rd0, %rd3; not.b64 %rd0, %rd0;"), 32);
    assert_eq!(in_flight("bar.sync 0;"), 16);
}

#[test]
fn a_link_carries_all_stores_and_plain_loads() {
    let body = "ld.u64 %rd1, [%t1]; st.v2.u64 [%t2], {1, 2}; st.relaxed.sys.u64 [%t2+1024], 1;
        ld.relaxed.sys.u64 %rd1, [%t2]; st.u64 [%t0], 1; st.u64 [%t3], 1;";
    let traffic = Devices::new(0).run(4, &[(0, body)]).unwrap().remove(0);
    assert_eq!(traffic.peers, [(1, [32, 0]), (2, [0, 96])].into());
    assert_eq!((traffic.device_bytes, traffic.host_bytes), (128, 32));
}
