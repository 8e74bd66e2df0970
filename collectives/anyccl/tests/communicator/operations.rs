use anyccl::{Call, Config, Group, Parts, ReduceOp, Transport, bf16};

use crate::{HUGE, assert_works, config, on_ranks, transports};

#[test]
fn pairs_of_buffers_give_each_operation_its_count() {
    on_ranks(&config(), 3, |comm| {
        let r = comm.rank() as i32;
        let (each, mut one, mut all) = ([r, 10 + r, 20 + r], [-1], [-1; 3]);
        comm.reduce_scatter((&each, &mut one), ReduceOp::Sum).unwrap();
        assert_eq!(one, [30 * r + 3]);
        comm.all_to_all((&each, &mut all)).unwrap();
        assert_eq!(all, [10 * r, 10 * r + 1, 10 * r + 2]);

        // What only the root uses is empty elsewhere.
        let on_root = if r == 1 { 3 } else { 0 };
        comm.scatter((&each[..on_root], &mut one), 1).unwrap();
        assert_eq!(one, [10 * r + 1]);
        comm.gather((&[r], &mut all[..on_root]), 1).unwrap();
        assert_eq!(all[..on_root], [0, 1, 2][..on_root]);
        comm.reduce((&each, &mut all[..on_root]), ReduceOp::Max, 1).unwrap();
        assert_eq!(all[..on_root], [2, 12, 22][..on_root]);
        comm.broadcast((&each[..on_root], &mut all), 1).unwrap();
        assert_eq!(all, [1, 11, 21]);
    });
}

#[test]
fn one_buffer_holds_all_the_parts_and_this_ranks_own() {
    on_ranks(&config(), 3, |comm| {
        let (rank, r) = (comm.rank(), comm.rank() as i32);
        let fresh = || [r, 10 + r, 20 + r];
        assert_eq!(comm.run(Call::all_gather(fresh().to_vec())).unwrap(), [0, 11, 22]);
        let gathered = comm.run(Call::gather(fresh().to_vec(), 2)).unwrap();
        assert_eq!(gathered, if rank == 2 { [0, 11, 22] } else { fresh() });
        assert_eq!(comm.run(Call::scatter(fresh().to_vec(), 2)).unwrap()[rank], 10 * r + 2);
        let reduced = comm.run(Call::reduce_scatter(fresh().to_vec(), ReduceOp::Avg)).unwrap();
        assert_eq!(reduced[rank], 10 * r + 1);
    });
}

#[test]
fn uneven_parts_may_be_empty_and_lie_anywhere() {
    on_ranks(&config(), 3, |comm| {
        let (rank, r) = (comm.rank(), comm.rank() as u8);
        let (counts, starts) = ([2, 0, 1], [2, usize::MAX, 0]);
        let placed = || Parts::placed(&counts, &starts);
        let mine = vec![r; counts[rank]];

        let mut all = [9; 5];
        comm.all_gather_v((&mine, &mut all), placed()).unwrap();
        assert_eq!(all, [2, 9, 0, 0, 9]);
        let gathered = comm.run(Call::gather_v(vec![r; 4], placed(), 1)).unwrap();
        assert_eq!(gathered, if rank == 1 { [2, 1, 0, 0] } else { [r; 4] });
        let (_, part) =
            comm.run(Call::scatter_v((&[5, 6, 7, 8], mine.clone()), placed(), 0)).unwrap();
        assert_eq!(part, [&[7, 8][..], &[], &[5]][rank]);
        let (_, part) =
            comm.run(Call::reduce_scatter_v((&[1, 2, r], mine), &counts, ReduceOp::Sum)).unwrap();
        assert_eq!(part, [&[3, 6][..], &[], &[3]][rank]);

        let (sent, mut received) = (vec![r; 3 * rank], [9; 3]);
        comm.all_to_all_v((&sent, &mut received), &[rank; 3], &[0, 1, 2]).unwrap();
        assert_eq!(received, [1, 2, 2]);
    });
}

#[test]
fn a_call_that_differs_from_the_last_in_one_argument_is_set_up_afresh() {
    on_ranks(&config(), 2, |comm| {
        let reduce =
            |op, root| comm.run(Call::reduce(vec![comm.rank() as i16 + 2], op, root)).unwrap()[0];
        let expect =
            |root, result| if comm.rank() == root { result } else { comm.rank() as i16 + 2 };
        assert_eq!(reduce(ReduceOp::Sum, 0), expect(0, 5));
        assert_eq!(reduce(ReduceOp::Sum, 1), expect(1, 5));
        assert_eq!(reduce(ReduceOp::Prod, 1), expect(1, 6));
        assert_eq!(reduce(ReduceOp::pre_mul_sum(2i16), 1), expect(1, 10));
        assert_eq!(reduce(ReduceOp::pre_mul_sum(3i16), 1), expect(1, 15));
        for _ in 0..2 {
            assert_eq!(
                comm.run(Call::all_reduce(vec![0x3f80i16], ReduceOp::Sum)).unwrap(),
                [0x7f00]
            );
            assert_eq!(
                comm.run(Call::all_reduce(vec![bf16::ONE], ReduceOp::Sum)).unwrap()[0].to_f32(),
                2.0
            );
        }
        for counts in [[1, 2], [2, 1]] {
            let all = comm.run(Call::all_to_all_v(
                (vec![comm.rank() as u8; 4], vec![9u8; 3]),
                &[counts[comm.rank()]; 2],
                &counts,
            ));
            assert_eq!(all.unwrap().1, [0, counts[1] as u8 - 1, 1]);
        }
    });
}

#[test]
fn one_thread_can_drive_every_rank_through_a_group() {
    for transport in transports() {
        let comms = config().transport(transport).connect_all(3).unwrap();
        let sent: Vec<_> = (0..3).map(|rank| vec![rank as u8; HUGE]).collect();
        let (mut received, mut sums) = (vec![vec![9u8; HUGE]; 3], [[1u64]; 3]);
        let mut group = Group::new();
        for ((comm, sent), (received, sum)) in
            comms.iter().zip(&sent).zip(received.iter_mut().zip(&mut sums))
        {
            group.add(comm, Call::send(sent, (comm.rank() + 1) % 3)).unwrap();
            group.add(comm, Call::all_reduce(sum, ReduceOp::Sum)).unwrap();
            group.add(comm, Call::recv(received, (comm.rank() + 2) % 3)).unwrap();
        }
        group.run().unwrap();
        assert_eq!(sums, [[3]; 3]);
        assert!((0..3).all(|rank| received[rank] == sent[(rank + 2) % 3]));
    }
}

#[test]
fn a_split_orders_by_key_and_outlives_its_parent() {
    let places = on_ranks(&config().transport(Transport::Tcp), 5, |comm| {
        let color = (comm.rank() != 4).then_some(comm.rank() as u32 % 2);
        let child = comm.split(color, -(comm.rank() as i32)).unwrap();
        drop(comm);
        child.map(|child| {
            assert_works(&child);
            assert_eq!(child.transport_to(1 - child.rank()), Some(Transport::Tcp));
            (child.rank(), child.size())
        })
    });
    assert_eq!(places, [Some((1, 2)), Some((1, 2)), Some((0, 2)), Some((0, 2)), None]);
}

/// Those within a host share their connections, unless another colour of the same split cannot.
#[test]
fn splits_within_a_host_and_across_hosts_mix() {
    let folder = tempfile::tempdir().unwrap();
    let file = anyccl::Rendezvous::File(folder.path().join("meet"));
    crate::in_parallel(0..4, |rank| {
        let config = config().rank(rank, 4).host_id(["a", "b"][rank / 2]);
        let world = config.rendezvous(file.clone()).connect().unwrap();
        for colors in [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0]] {
            let child = world.split(Some(colors[rank]), 0).unwrap().unwrap();
            let members: Vec<_> = (0..4).filter(|&it| colors[it] == colors[rank]).collect();
            assert_eq!(child.parent_ranks(), members);
            for (peer, member) in members.iter().enumerate() {
                let expected = if member / 2 == rank / 2 { Transport::Shm } else { Transport::Tcp };
                assert_eq!(child.transport_to(peer), Some(expected));
            }
            assert_works(&child);
            child.create_window(8).unwrap().barrier().unwrap();
            assert_works(&child.split(Some(rank as u32 / 2), 0).unwrap().unwrap());
        }
    });
}

#[test]
fn ranks_may_leave_a_split_and_its_parent_the_moment_that_their_last_call_ends() {
    for root in (0..4).cycle().take(40) {
        on_ranks(&config(), 4, |comm| {
            let child = comm.split(Some(0), 0).unwrap().unwrap();
            drop(comm);
            let value = child.run(Call::broadcast(vec![child.rank() as u32; 1000], root));
            assert_eq!(value.unwrap(), [root as u32; 1000]);
        });
    }
}

#[test]
fn ranks_may_leave_the_moment_that_their_last_call_ends() {
    for transport in transports() {
        for root in (0..4).cycle().take(40) {
            on_ranks(&config().transport(transport), 4, |comm| {
                let value = comm.run(Call::broadcast(vec![comm.rank() as u32; 1000], root));
                assert_eq!(value.unwrap(), [root as u32; 1000]);
            });
        }
    }
}

#[test]
fn a_split_may_have_its_own_settings_and_a_bad_one_spares_the_parent() {
    on_ranks(&config().deterministic(true), 3, |comm| {
        let child =
            comm.split_with(Some(0), 0, &Config::new().transport(Transport::Tcp)).unwrap().unwrap();
        assert_eq!((child.transport_to(0), child.is_deterministic()), (Some(Transport::Tcp), true));
        assert_works(&child);

        let config = if comm.rank() == 1 { Config::new().device(9) } else { Config::new() };
        let error = comm.split_with(Some(0), 0, &config).unwrap_err().to_string();
        let expected =
            if comm.rank() == 1 { "has no device 9" } else { "rank 1 could not get ready" };
        assert!(error.contains(expected), "{error}");
        assert_works(&comm);
    });
}
