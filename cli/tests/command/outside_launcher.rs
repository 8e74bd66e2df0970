//! Without `-n`, each process is one rank.

use std::net::TcpListener;

use serde_json::json;

use crate::harness::{Invocation, anyccl};

const BENCH: &str = "bench -e 64 --iters 2 --json";

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Rank 0 starts last, so the others must wait for it.
fn three_ranks_meet(configure: impl Fn(Invocation) -> Invocation) {
    let [mut last, mut middle, mut first] = [2, 1, 0].map(|rank| {
        let invocation = anyccl(BENCH).env("RANK", rank).env("WORLD_SIZE", 3);
        configure(invocation.env("ANYCCL_IFNAME", "lo").env("ANYCCL_SECRET", "tests")).start()
    });
    let report = first.finish().json();
    assert_eq!((&report["ranks"], &report["wrong"]), (&json!(3), &json!(0)));
    assert_eq!([middle.finish().output(), last.finish().output()], ["", ""]);
}

#[test]
fn ranks_meet_at_a_tcp_address() {
    let url = format!("tcp://127.0.0.1:{}", free_port());
    three_ranks_meet(|rank| rank.env("ANYCCL_RENDEZVOUS", &url));
}

#[test]
fn ranks_meet_by_the_master_address_while_its_port_is_taken() {
    /// The ranks meet this far above `MASTER_PORT`.
    const OFFSET: u16 = 1009;
    let mut masters = (0..100).map(|_| TcpListener::bind(("127.0.0.1", free_port() - OFFSET)));
    let master = masters.find_map(Result::ok).unwrap();
    let port = master.local_addr().unwrap().port();
    three_ranks_meet(|rank| rank.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port));
}

#[test]
fn with_no_launcher_it_is_a_world_of_one() {
    assert_eq!(anyccl(BENCH).finish().json()["ranks"], 1);
}

#[test]
fn ranks_with_nowhere_to_meet_say_what_to_set() {
    let invocation = anyccl(BENCH).env("RANK", 0).env("WORLD_SIZE", 2);
    invocation.finish().refuses("set ANYCCL_RENDEZVOUS");
}
