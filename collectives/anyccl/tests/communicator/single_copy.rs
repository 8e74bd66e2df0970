//! Calls on ordinary memory, which the kernel copies for peers.

use anyccl::{Algorithm, Call, Collective, Communicator, Keyword, Transport};

use crate::{config, in_parallel, on_ranks};

/// Makes one call on `count` elements for each rank, and spoils the buffers as soon as it returns.
fn exchange(comm: &Communicator, call: (Collective, Algorithm, bool), count: usize, round: usize) {
    let ((collective, algorithm, is_in_place), rank) = (call, comm.rank());
    let is_gather = collective == Collective::AllGather;
    let part = |from: usize, to: usize| {
        let first = round << 26 | from << 23 | if is_gather { 0 } else { to << 20 };
        first as u32..(first + count) as u32
    };
    let mut input: Vec<_> = (0..comm.size()).flat_map(|to| part(rank, to)).collect();
    let mut output = if is_in_place { input.clone() } else { vec![0; input.len()] };
    let apart = (&input[..if is_gather { count } else { input.len() }], &mut output);
    match (is_gather, is_in_place) {
        (true, true) => comm.run(Call::all_gather(apart.1).algorithm(algorithm)).map(drop),
        (true, false) => comm.run(Call::all_gather(apart).algorithm(algorithm)).map(drop),
        (false, true) => comm.run(Call::all_to_all(apart.1).algorithm(algorithm)).map(drop),
        (false, false) => comm.run(Call::all_to_all(apart).algorithm(algorithm)).map(drop),
    }
    .unwrap();
    input.fill(u32::MAX);
    let got = output.clone();
    output.fill(u32::MAX);
    std::hint::black_box((input, output));
    assert!(got.into_iter().eq((0..comm.size()).flat_map(|from| part(from, rank))));
}

fn calls() -> impl Iterator<Item = (Collective, Algorithm, bool)> {
    let with =
        |it| Algorithm::ALL.iter().filter(move |how| how.serves(it)).map(move |&how| (it, how));
    let algorithms = [Collective::AllGather, Collective::AllToAll].into_iter().flat_map(with);
    algorithms.flat_map(|(it, how)| [false, true].map(|in_place| (it, how, in_place)))
}

/// The shortest part that qualifies, one that ends in a short message, and one that laps the ring.
#[test]
fn a_buffer_is_its_owners_again_when_the_call_ends() {
    for ranks in [2, 3] {
        on_ranks(&config().transport(Transport::Shm).single_copy(true), ranks, |comm| {
            for count in [8 << 10, (32 << 10) + 3, 300_000] {
                calls().zip(1..).for_each(|(call, round)| exchange(&comm, call, count, round));
            }
        });
    }
}

/// There are enough rounds for a trial, and the last rank is on another host.
#[test]
fn ranks_may_differ_in_their_settings_and_change_their_way() {
    let folder = tempfile::tempdir().unwrap();
    let settings = [Some(true), None, None, Some(false), Some(true)];
    in_parallel(settings.into_iter().enumerate(), |(rank, setting)| {
        let config = config().rank(rank, settings.len()).host_id((rank / 4).to_string());
        let config = setting.into_iter().fold(config, anyccl::Config::single_copy);
        let comm = config.rendezvous(anyccl::Rendezvous::File(folder.path().join("meet")));
        let comm = comm.connect().unwrap();
        for round in 0..8 {
            calls().for_each(|call| exchange(&comm, call, 10_000, round));
        }
    });
}
