use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyccl::{
    Config, Error, Joining, Rendezvous, Store, StoreError, Transport, UniqueId, async_trait,
};

use crate::{assert_works, config, in_parallel};

#[derive(Default)]
struct Map(Mutex<HashMap<String, Vec<u8>>>);

#[async_trait]
impl Store for Map {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        if key == "broken" {
            return Err("the disk is on fire".into());
        }
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

fn store(key: &str) -> Rendezvous {
    Rendezvous::Store { store: Arc::new(Map::default()), key: key.into() }
}

/// A port that nothing else is given for as long as the result lives: a closed listener's
/// connection keeps it, yet lets a new listener have it.
fn reserved_port() -> (u16, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (address.port(), [TcpStream::connect(address).unwrap(), listener.accept().unwrap().0])
}

fn tcp(port: u16) -> Rendezvous {
    format!("tcp://127.0.0.1:{port}").parse().unwrap()
}

/// The errors of ranks that join through one id, each with its own configuration.
fn errors(configs: impl IntoIterator<Item = Config>) -> Vec<Error> {
    let id = config().unique_id().unwrap();
    in_parallel(configs, |config| config.rendezvous(id.clone()).connect().unwrap_err())
}

#[test]
fn an_address_a_file_and_a_store_each_serve_again_and_again() {
    let (folder, (port, _reserved)) = (tempfile::tempdir().unwrap(), reserved_port());
    for rendezvous in [tcp(port), Rendezvous::File(folder.path().join("meet")), store("job")] {
        in_parallel((0..4).rev(), |rank| {
            let config = config().rank(rank, 4).rendezvous(rendezvous.clone()).secret("s3cret");
            for _ in 0..10 {
                assert_works(&config.connect().unwrap());
            }
        });
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn an_id_travels_as_bytes_and_serves_once() {
    let bytes = config().unique_id().unwrap().to_bytes();
    let join =
        |rank| config().rank(rank, 3).rendezvous(UniqueId::from_bytes(&bytes).unwrap()).connect();
    in_parallel(0..3, |rank| assert_works(&join(rank).unwrap()));
    assert!(join(0).unwrap_err().to_string().contains("an id serves one communicator"));
}

#[test]
fn hosts_get_shared_memory_within_and_tcp_between() {
    let id = config().unique_id().unwrap();
    in_parallel(0..4, |rank| {
        let host = ["a", "a", "b", "b"][rank];
        let comm = config().rank(rank, 4).rendezvous(id.clone()).host_id(host).connect().unwrap();
        assert_eq!(comm.transport_to(rank ^ 1), Some(Transport::Shm));
        assert_eq!(comm.transport_to(rank ^ 2), Some(Transport::Tcp));
        assert_eq!((comm.transport_to(4), comm.backend_of(3)), (None, Some("host")));
        assert_works(&comm);
    });
}

#[test]
fn ranks_that_disagree_at_start_up_all_hear_why() {
    let rank = |rank| config().rank(rank, 2);
    let on_host = |number, host: &str| rank(number).transport(Transport::Shm).host_id(host);
    for (configs, expected) in [
        (
            [rank(0), rank(1).deterministic(true)],
            "ANYCCL_DETERMINISTIC is 1 on rank 1, but 0 on rank 0",
        ),
        (
            [rank(0), rank(1).transport(Transport::Tcp)],
            "ANYCCL_TRANSPORT is tcp on rank 1, but auto on rank 0",
        ),
        (
            [rank(0), rank(1).encrypt(anyccl::Encryption::Never)],
            "ANYCCL_ENCRYPT is 0 on rank 1, but auto on rank 0",
        ),
        ([rank(1), rank(1)], "rank 1 joined twice"),
        ([rank(0), config().rank(1, 3)], "3 on rank 1"),
        (
            [on_host(0, "a"), on_host(1, "b")],
            "the transport is shm, but rank 1 is not on the same host",
        ),
    ] {
        for error in errors(configs) {
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}

#[test]
fn where_most_ranks_agree_only_the_odd_one_is_named() {
    let rank = |rank| config().rank(rank, 3);
    for (odd, expected) in [
        (rank(0).deterministic(true), "ANYCCL_DETERMINISTIC is 1 on rank 0, but 0 on the others"),
        (config().rank(0, 2), "the number of ranks is 2 on rank 0, but 3 on the others"),
        (config().rank(0, 9), "the number of ranks is 9 on rank 0, but 3 on the others"),
        (config().rank(5, 9), "the number of ranks is 9 on rank 5, but 3 on the others"),
    ] {
        assert_eq!(errors([odd, rank(1), rank(2)]), vec![Error::Mismatch(expected.into()); 3]);
    }
}

#[test]
fn ranks_that_never_come_are_named() {
    let impatient = |rank| config().rank(rank, 4).timeout(Duration::from_secs(2));
    let expected = Error::Timeout("rank 1, rank 3 did not join within 2s, or left again".into());
    assert_eq!(errors([impatient(0), impatient(2)]), [expected.clone(), expected]);

    let error = impatient(1).rendezvous(store("job")).connect().unwrap_err().to_string();
    assert!(
        error.starts_with("rank 0 did not appear at the store's key \"job\" within 2s"),
        "{error}"
    );
}

#[test]
fn a_wrong_secret_or_a_silent_stranger_keeps_nobody_else_out() {
    let (port, _reserved) = reserved_port();
    let rank = |rank, secret: &str| config().rank(rank, 2).rendezvous(tcp(port)).secret(secret);
    let first = rank(0, "right").connect_async();
    let error = rank(1, "wrong").connect().unwrap_err().to_string();
    let expected = "it has a different secret; set the same ANYCCL_SECRET on all ranks";
    assert!(error.ends_with(expected), "{error}");
    let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    in_parallel([first, rank(1, "right").connect_async()], |rank| {
        assert_works(&rank.wait().unwrap())
    });
}

#[test]
fn a_file_left_by_an_earlier_job_is_replaced_but_a_users_file_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("meet");
    let rank = |rank| config().rank(rank, 2).rendezvous(Rendezvous::File(path.clone()));

    std::fs::write(&path, "my thesis").unwrap();
    assert!(
        rank(0).connect().unwrap_err().to_string().ends_with("it already holds something else")
    );
    assert_eq!(std::fs::read(&path).unwrap(), b"my thesis");

    let spent = config().unique_id().unwrap();
    config().rank(0, 1).rendezvous(spent.clone()).connect().unwrap();
    std::fs::write(&path, spent.to_bytes()).unwrap();
    in_parallel([rank(1).connect_async(), rank(0).connect_async()], |rank| {
        assert_works(&rank.wait().unwrap())
    });
}

#[test]
fn what_cannot_start_says_why() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for (config, expected) in [
        (config().rank(2, 2), "rank 2 is out of range for 2 ranks"),
        (config().rank(0, 0), "the number of ranks is 0; expected 1 to 16384"),
        (config().rendezvous(store("job")), "a rendezvous is given, but the rank and the number"),
        (
            config().backend("tpu"),
            "unknown backend \"tpu\"; expected one of auto, cuda, rocm, xpu, host",
        ),
        (config().device(1), "backend host has no device 1"),
        (config().interfaces("nonesuch0"), "\"nonesuch0\" matches no interface that is up"),
        (
            config().rank(0, 2).rendezvous(tcp(port)).secret("s"),
            "rank 0 cannot listen at tcp://127.0.0.1:",
        ),
        (config().rank(1, 2).rendezvous(store("broken")), "the disk is on fire"),
    ] {
        let error = config.connect().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_rank_that_cannot_start_tells_its_peers_at_every_kind_of_rendezvous() {
    let (folder, (port, _reserved)) = (tempfile::tempdir().unwrap(), reserved_port());
    let faults: [fn(Config) -> Config; 3] =
        [|it| it.device(1), |it| it.interfaces("nonesuch0"), |it| it.timeout(Duration::ZERO)];
    for (victim, fault) in [0, 2].into_iter().flat_map(|rank| faults.map(|fault| (rank, fault))) {
        let id = config().unique_id().unwrap().into();
        for place in [id, tcp(port), Rendezvous::File(folder.path().join("meet")), store("job")] {
            let mut errors = in_parallel(0..3, |rank| {
                let config = config().rank(rank, 3).rendezvous(place.clone()).secret("s");
                if rank == victim { fault(config) } else { config }.connect().unwrap_err()
            });
            let own = errors.remove(victim);
            assert!(matches!(own, Error::Config(_)), "{own:?}");
            let told = Error::Remote(format!("rank {victim} failed during start-up: {own}"));
            assert_eq!(errors, [told.clone(), told], "{place:?}");
        }
    }
}

#[test]
fn a_rank_that_cannot_start_does_not_wait_out_the_timeout_and_an_id_tells_latecomers() {
    let (id, (port, _reserved)) = (config().unique_id().unwrap(), reserved_port());
    let rank = |rank| config().rank(rank, 2).secret("s").timeout(Duration::from_secs(3600));
    let places = [(0, store("a")), (1, store("b")), (1, tcp(port)), (1, id.clone().into())];
    in_parallel(places, |(number, place)| {
        let error = rank(number).device(1).rendezvous(place).connect().unwrap_err();
        assert!(matches!(error, Error::Config(_)), "{error:?}");
    });
    let error = rank(0).rendezvous(id).connect().unwrap_err().to_string();
    assert!(error.starts_with("rank 1 failed during start-up: "), "{error}");
}

#[test]
fn a_rank_0_that_cannot_start_stays_while_its_peers_keep_coming() {
    let place = store("job");
    let errors = in_parallel(0..4, |rank| {
        std::thread::sleep(Duration::from_millis(2500) * rank as u32);
        let config = config().rank(rank, 4).rendezvous(place.clone());
        config.device(usize::from(rank == 0)).connect().unwrap_err()
    });
    let told = Error::Remote(format!("rank 0 failed during start-up: {}", errors[0]));
    assert_eq!(errors[1..], [told.clone(), told.clone(), told]);
}

/// Rank 0 of two, once it has written the file.
fn waiting_at(path: &Path, config: Config) -> Joining {
    let first = config.rank(0, 2).rendezvous(Rendezvous::File(path.into())).connect_async();
    let deadline = Instant::now() + Duration::from_secs(60);
    while !path.exists() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(1));
    }
    first
}

#[test]
fn the_file_of_a_job_that_is_still_joining_is_not_taken_over() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("meet");
    let rank = |rank| config().rank(rank, 2).rendezvous(Rendezvous::File(path.clone()));
    let first = waiting_at(&path, config());
    let error = rank(0).connect().unwrap_err().to_string();
    assert!(error.starts_with("another job is using this rendezvous"), "{error}");
    in_parallel([first, rank(1).connect_async()], |rank| assert_works(&rank.wait().unwrap()));
}

#[test]
fn another_users_file_is_followed_only_with_a_secret() {
    let folder = tempfile::tempdir().unwrap();
    for secret in ["", "s3cret"] {
        let (path, config) = (folder.path().join(format!("meet{secret}")), config().secret(secret));
        let _first = waiting_at(&path, config.clone());
        if std::os::unix::fs::chown(&path, Some(65534), None).is_err() {
            return eprintln!("SKIPPED: only root can give a file away");
        }
        let second = config.rank(1, 2).rendezvous(Rendezvous::File(path));
        if secret.is_empty() {
            let error = second.timeout(Duration::from_secs(2)).connect().unwrap_err().to_string();
            assert!(error.contains("another user owns it"), "{error}");
        } else {
            second.connect().unwrap();
        }
    }
}

#[test]
fn a_rank_that_withdraws_may_come_back() {
    let id = config().unique_id().unwrap();
    let rank = |rank| config().rank(rank, 3).rendezvous(id.clone());
    let (first, withdrawn) = (rank(0).connect_async(), rank(1).connect_async());
    // One thread runs every bootstrap, so by the end of some others those two have arrived.
    for _ in 0..20 {
        config().rank(0, 1).rendezvous(config().unique_id().unwrap()).connect().unwrap();
    }
    drop(withdrawn);
    let ranks = [first, rank(2).connect_async(), rank(1).connect_async()];
    in_parallel(ranks, |rank| assert_works(&rank.wait().unwrap()));
}
