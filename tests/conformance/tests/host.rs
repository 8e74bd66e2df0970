//! The host backend conforms.

mod common;

use anyccl::{Algorithm, Keyword, Transport};
use anyccl_conformance::{Options, Report};
use common::{failures, run_ranks};

fn assert_all_passed(report: &Report, links: &[&str]) {
    let failures = failures(report);
    let first = &failures[..failures.len().min(30)];
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), first.join("\n"));
    assert_eq!(report.skipped(), 0);
    let is_used = |name: &&str| report.cases.iter().any(|c| c.name.split('/').nth(1) == Some(name));
    assert_eq!(["shm", "mixed", "tcp"].into_iter().filter(is_used).collect::<Vec<_>>(), links);
}

#[test]
fn one_rank_passes() {
    assert_all_passed(&run_ranks(1, &Options::default(), |_, config| config), &["shm", "tcp"]);
}

#[test]
fn three_ranks_pass() {
    let report = run_ranks(3, &Options::default(), |_, config| config);
    assert_all_passed(&report, &["shm", "tcp"]);
    assert_eq!(report.backends, ["host"; 3]);
}

#[test]
fn ranks_on_two_hosts_pass_over_mixed_links() {
    let mut options = Options::default();
    options.filter = Some("/mixed/".into());
    let report = run_ranks(4, &options, |rank, config| config.host_id(["a", "a", "b", "a"][rank]));
    assert_all_passed(&report, &["mixed"]);
}

/// Three hosts make the rounds between hosts odd, and none has consecutive ranks.
#[test]
fn hierarchical_plans_pass_on_uneven_interleaved_hosts() {
    let mut options = Options::default();
    options.filter = Some("/mixed/hierarchical".into());
    let hosts = ["a", "b", "c", "a", "b", "a"];
    let report = run_ranks(6, &options, |rank, config| config.host_id(hosts[rank]));
    assert_all_passed(&report, &["mixed"]);
    for algorithm in Algorithm::ALL.iter().filter(|it| it.name().starts_with("hierarchical")) {
        let name = format!("/{algorithm}/");
        assert!(report.cases.iter().any(|case| case.name.contains(&name)), "{name}");
    }
}

#[test]
fn a_named_transport_that_cannot_connect_fails_and_the_rest_goes_on() {
    let mut options = Options::default();
    options.filter = Some("split/".into());
    options.transports = vec![Transport::Shm, Transport::Tcp];
    let report = run_ranks(2, &options, |rank, config| config.host_id(rank.to_string()));
    let each = report.cases.len() / 2;
    assert_eq!((report.failed(), report.skipped(), report.passed()), (1, each - 1, each));
}
