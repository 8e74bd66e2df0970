//! Running algorithms that users have written.

use std::time::Duration;

use anyccl::Collective::{self, *};
use anyccl::plan::{Draft, Placement, Schedule, input, output, scratch};
use anyccl::{Algorithm, Communicator, Config, DataType, Error, Keyword, ReduceOp, raw};

use crate::{config, in_parallel, on_ranks, transports};

const FILES: [&str; 2] = [
    include_str!("../../../../tests/plans/fused_ring.xml"),
    include_str!("../../../../tests/plans/all_pairs.xml"),
];

fn exported(algorithm: Algorithm, collective: Collective, ranks: u32) -> Schedule {
    Schedule::of_built_in(algorithm, collective, ranks, ranks - 1).unwrap()
}

/// Makes one call by the plan and one by a built-in, and compares all the memory of the two.
fn compare(comm: &Communicator, plan: &Schedule, count: usize, op: ReduceOp, is_in_place: bool) {
    let (collective, rank, whole) = (plan.collective().unwrap(), comm.rank(), comm.size() * count);
    let root = plan.root().unwrap_or(0) as usize;
    assert_eq!(comm.plan_for(collective, 4, DataType::I32, root), Some(plan.name()));
    let (send_at, recv_at) = match collective {
        _ if !is_in_place => (0, whole + 1),
        AllGather | Gather => (rank * count, 0),
        ReduceScatter | Scatter => (0, rank * count),
        _ => (0, 0),
    };
    let mut rng = fastrand::Rng::with_seed((rank + count) as u64);
    // No plan serves an average of integers, so that takes floats whose sums are exact.
    let data_type = if op == ReduceOp::Avg { DataType::F32 } else { DataType::I32 };
    let element =
        |_| if data_type.is_float() { f32::from(rng.i16(..)).to_bits() } else { rng.u32(..) };
    let before: Vec<_> = (0..2 * whole + 2).map(element).collect();
    let [ours, theirs] = [None, Some(Algorithm::Direct)].map(|algorithm| {
        let (mut memory, mut call) = (before.clone(), raw::Call::new(collective, data_type, count));
        let start = memory.as_mut_ptr();
        (call.send, call.recv) =
            (start.wrapping_add(send_at).cast(), start.wrapping_add(recv_at).cast());
        (call.op, call.root, call.algorithm) = (op, root, algorithm);
        std::thread::sleep(Duration::from_micros(rng.u64(..300)));
        // SAFETY: the call blocks, and the memory holds both buffers.
        unsafe { comm.submit(&call, None) }.unwrap();
        memory
    });
    assert!(
        ours == theirs,
        "{} on rank {rank}: {count} elements, {op}, in place: {is_in_place}",
        plan.name()
    );
}

fn assert_right(config: Config, plan: &Schedule, counts: &[usize]) {
    on_ranks(&config.add_plan(plan.clone()), plan.ranks() as usize, |comm| {
        let ops = [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::pre_mul_sum(comm.rank() as i32 + 2)];
        let ops = &ops[..if plan.collective().unwrap().reduces() { 3 } else { 1 }];
        for (&count, &op) in counts.iter().flat_map(|count| ops.iter().map(move |op| (count, op))) {
            // Neighbours differ in placement.
            (0..2).for_each(|turn| compare(&comm, plan, count, op, (comm.rank() + turn) % 2 == 0));
        }
    });
}

#[test]
fn a_file_takes_any_count_operator_and_placement() {
    for (file, transport) in FILES.into_iter().zip(transports()) {
        let plan = Schedule::from_xml(file.as_bytes()).unwrap();
        assert_right(config().transport(transport), &plan, &[1, 2, 6, 7, 1001, 210_000, 210_001]);
    }
}

#[test]
fn exported_built_ins_run() {
    for collective in
        [Broadcast, Reduce, AllReduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll]
    {
        for &algorithm in Algorithm::ALL[..8].iter().filter(|it| it.serves(collective)) {
            assert_right(config(), &exported(algorithm, collective, 3), &[1, 12, 13]);
        }
        assert_right(config(), &exported(Algorithm::Direct, collective, 1), &[5]);
    }
}

#[test]
fn plans_that_use_their_buffers_oddly_run() {
    // It overwrites the input outside its own part, which a call's must not be.
    let mut clobbers = Draft::new("clobbers", ReduceScatter, 3, 2, Placement::InPlace);
    for owner in 0..3 {
        let at = |hop| input((owner + hop) % 3, 2 * owner).span(2);
        (2..=3).fold(at(1), |sum, hop| clobbers.reduce(sum, at(hop)));
    }
    // It parks a long chunk in a short one, and one step ends a sum while it goes on with another.
    let mut parks = Draft::new("parks", AllReduce, 3, 2, Placement::OutOfPlace);
    let sums = parks.copy(input(0, 0).span(2), scratch(0, 0).span(2));
    parks.copy(input(1, 0), output(0, 1));
    parks.reduce(output(0, 1), scratch(0, 0));
    parks.reduce(input(2, 0).span(2), sums);
    parks.reduce(input(1, 1), scratch(0, 1));
    (0..3).for_each(|rank| _ = parks.channel(rank).copy(sums, output(rank, 0).span(2)));
    // In place, this would overwrite what it has yet to send.
    let mut hasty = Draft::new("hasty", AllToAll, 2, 3, Placement::OutOfPlace);
    for (from, to) in [(0, 0), (0, 1), (1, 1)] {
        hasty.copy(input(from, 3 * to).span(3), output(to, 3 * from).span(3));
    }
    hasty.copy(output(1, 0), scratch(1, 2));
    hasty.copy(input(1, 0).span(3), scratch(1, 0).span(3));
    hasty.copy(scratch(1, 0).span(3), output(0, 3).span(3));
    for plan in [clobbers, parks, hasty] {
        assert_right(config(), &plan.finish().unwrap(), &[1, 6, 7, 120_000, 120_001]);
    }
}

/// Renumbers the steps of each worker, so that the reader has no trivial objection.
fn renumbered(lines: &[String]) -> String {
    let mut position = 0..;
    let mut number = |line: &String| match line.split_once("\" type=") {
        Some((_, rest)) => format!("<step s=\"{}\" type={rest}\n", position.next().unwrap()),
        None => {
            position = 0..;
            format!("{line}\n")
        }
    };
    lines.iter().map(&mut number).collect()
}

fn with(line: &str, attribute: &str, value: &str) -> String {
    let Some((head, rest)) = line.split_once(&format!(" {attribute}=\"")) else {
        return line.into();
    };
    format!("{head} {attribute}=\"{value}\"{}", rest.split_once('"').unwrap().1)
}

fn mutants(file: &str) -> Vec<String> {
    let lines: Vec<_> = file.lines().map(String::from).collect();
    let mut all = Vec::new();
    for (nth, line) in
        lines.iter().enumerate().filter(|(_, it)| it.contains("<step") || it.contains("<tb"))
    {
        let unordered = with(&with(line, "depid", "-1"), "deps", "-1");
        let mut changes = vec![vec![], vec![line.clone(); 2], vec![unordered]];
        for (attributes, values) in [
            (
                &["srcoff", "dstoff", "cnt", "send", "recv", "chan", "depid", "deps"][..],
                &["0", "1", "2"][..],
            ),
            (&["srcbuf", "dstbuf"], &["i", "o", "s"]),
            (&["type"], &["s", "r", "rcs", "rrc", "rrs", "rrcs", "cpy", "re", "nop"]),
        ] {
            changes.extend(
                attributes
                    .iter()
                    .flat_map(|it| values.iter().map(|value| vec![with(line, it, value)])),
            );
        }
        let mutate =
            |change: &Vec<String>| renumbered(&[&lines[..nth], change, &lines[nth + 1..]].concat());
        all.extend(changes.iter().map(mutate));
    }
    all
}

#[test]
fn every_mutant_is_rejected_or_still_right() {
    let built_ins =
        [exported(Algorithm::Bruck, AllToAll, 3), exported(Algorithm::Direct, AllReduce, 3)];
    let (mut rejected, mut ran) = (0, 0);
    for file in FILES.map(String::from).into_iter().chain(built_ins.map(|plan| plan.to_xml())) {
        let mut seen = std::collections::HashSet::new();
        for mutant in mutants(&file) {
            match Schedule::from_xml(mutant.as_bytes()) {
                Ok(plan) if !seen.insert(plan.to_xml()) => {}
                Ok(plan) if plan.clone().prove().is_ok() => {
                    assert_right(config(), &plan, &[6, 7]);
                    ran += 1;
                }
                _ => rejected += 1,
            }
        }
    }
    println!("{rejected} were rejected, and {ran} ran");
    assert!(rejected > 1000 && ran > 10, "{rejected} were rejected, and {ran} ran");
}

/// Each rank adds the others' inputs to its own, so that three ranks round differently.
fn own_first(name: &str) -> Draft {
    let mut plan = Draft::new(name, AllReduce, 3, 1, Placement::OutOfPlace);
    for rank in 0..3 {
        let sum = plan.copy(input(rank, 0), output(rank, 0));
        (1..3).for_each(|hop| _ = plan.reduce(input((rank + hop) % 3, 0), sum));
    }
    plan
}

#[test]
fn a_plan_is_chosen_for_the_calls_that_it_fits() {
    let uneven = own_first("ring").sizes(8..=64).finish().unwrap();
    let plans = config().add_plan(exported(Algorithm::Ring, AllReduce, 2)).add_plan(uneven);
    let plans = plans.add_plan(exported(Algorithm::Tree, Broadcast, 3));
    let chosen = |config: Config| {
        let comm = config.connect_all(3).unwrap().remove(0);
        let calls = [
            (AllReduce, 64, DataType::I32, 0),
            (AllReduce, 68, DataType::I32, 0),
            (AllReduce, 64, DataType::F32, 0),
        ];
        let calls = calls.into_iter().chain([1, 2].map(|root| (Broadcast, 4, DataType::F32, root)));
        let name = |(collective, bytes, data_type, root)| {
            comm.plan_for(collective, bytes, data_type, root).unwrap_or("-")
        };
        calls.map(name).collect::<Vec<_>>().join(" ")
    };
    let forced = plans.clone().algorithm_named("plan:ring");
    assert_eq!(chosen(plans.clone()), "plan:ring - - - broadcast_tree");
    assert_eq!(chosen(forced.clone()), "plan:ring plan:ring plan:ring - broadcast_tree");
    assert_eq!(
        chosen(forced.clone().deterministic(true)),
        "plan:ring plan:ring - - broadcast_tree"
    );
    assert_eq!(chosen(plans.clone().algorithm(Algorithm::OneShot)), "- - - - broadcast_tree");
    let unknown = plans.algorithm_named("mine").check_plans().unwrap_err().to_string();
    assert!(unknown.ends_with("auto, all_reduce_ring, plan:ring, broadcast_tree"), "{unknown}");

    // Only the plan gives each rank other bits.
    let sums = on_ranks(&forced, 3, |comm| {
        let (part, mut value) =
            (comm.split(Some(0), 0).unwrap().unwrap(), [[1e8f32, -1e8, 1.0][comm.rank()]]);
        part.all_reduce(&mut value, ReduceOp::Sum).map(|()| value[0]).unwrap()
    });
    assert_eq!(sums, [1.0, 0.0, 0.0]);
}

#[test]
fn plans_are_proved_at_load_and_compared_across_ranks() {
    let empty = Draft::new("empty", AllGather, 2, 1, Placement::InPlace).finish().unwrap();
    let Err(Error::Config(message)) = config().add_plan(empty).connect_all(1) else { panic!() };
    assert!(message.starts_with("the plan empty: rank 0: output 1 holds nothing"), "{message}");
    let Err(Error::Config(message)) = config().algorithm_path(":/no/such").check_plans() else {
        panic!()
    };
    assert!(message.starts_with("ANYCCL_ALGO_PATH: /no/such: No such file"), "{message}");

    let id = config().unique_id().unwrap().to_bytes();
    for outcome in in_parallel(0..3, |rank| {
        let plan =
            own_first("same name").sizes(0..=if rank == 1 { 8 } else { 16 }).finish().unwrap();
        config()
            .add_plan(plan)
            .rank(rank, 3)
            .rendezvous(anyccl::UniqueId::from_bytes(&id).unwrap())
            .connect()
    }) {
        let Err(Error::Mismatch(message)) = outcome else { panic!("{outcome:?}") };
        assert!(
            message.contains("ANYCCL_ALGO_PATH is 1 plan with digest")
                && message.contains("on rank 1"),
            "{message}"
        );
    }
}

#[test]
fn a_forced_name_that_plans_share_gives_the_one_for_the_size() {
    let mut in_order = Draft::new("shared", AllReduce, 3, 1, Placement::InPlace);
    let sum = (1..3).fold(input(0, 0), |sum, rank| in_order.reduce(sum, input(rank, 0)));
    (0..2).for_each(|rank| _ = in_order.copy(sum, input(rank, 0)));
    let config = config().add_plan(own_first("shared").sizes(0..=4).finish().unwrap());
    let config = config.add_plan(in_order.sizes(8..=8).finish().unwrap()).algorithm_named("shared");
    let sums = on_ranks(&config, 3, |comm| {
        [1, 2].map(|count| {
            let mut values = vec![[1e8f32, -1e8, 1.0][comm.rank()]; count];
            comm.all_reduce(&mut values, ReduceOp::Sum).map(|()| values[0]).unwrap()
        })
    });
    assert_eq!(sums, [[1.0, 1.0], [0.0, 1.0], [0.0, 1.0]]);
}
