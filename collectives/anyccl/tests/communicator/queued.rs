//! Calls of several communicators on one stream, when one of them fails.

use anyccl::{Call, Communicator, Error, Event, ReduceOp, Stream};

use crate::config;

fn pair() -> [Communicator; 2] {
    config().connect_all(2).unwrap().try_into().unwrap()
}

fn sum() -> Call<'static, Vec<u32>> {
    Call::all_reduce(vec![1], ReduceOp::Sum)
}

#[test]
fn a_failure_passes_down_the_stream_and_to_no_other() {
    let ([first, lost], [second, peer], [apart, its_peer]) = (pair(), pair(), pair());
    let [stream, other] = [(); 2].map(|()| Stream::new(first.device()).unwrap());
    let calls = [first.enqueue(sum(), &stream), second.enqueue(sum(), &stream)];
    let call_apart = apart.enqueue(sum(), &other);
    lost.abort();
    let error = peer.run(sum()).unwrap_err();
    assert!(matches!(&error, Error::Remote(it) if it.contains("abort")), "{error}");
    assert!(calls.into_iter().all(|call| call.wait().is_err()));
    assert_eq!(its_peer.run(sum()).unwrap(), [2]);
    assert_eq!(call_apart.wait().unwrap(), [2]);
}

#[test]
fn a_wait_for_the_failed_call_tells_the_program() {
    let ([first, lost], [second, peer]) = (pair(), pair());
    let stream = Stream::new(first.device()).unwrap();
    let call = first.enqueue(sum(), &stream);
    lost.abort();
    assert!(call.wait().is_err());
    let call = second.enqueue(sum(), &stream);
    assert_eq!(peer.run(sum()).unwrap(), [2]);
    assert_eq!(call.wait().unwrap(), [2]);
}

#[test]
fn a_failure_passes_through_an_event_of_ours_or_one_that_is_declared() {
    [false, true].into_iter().for_each(pass_through_an_event);
}

fn pass_through_an_event(is_declared: bool) {
    let ([first, lost], [second, peer]) = (pair(), pair());
    let [stream, other] = [(); 2].map(|()| Stream::new(first.device()).unwrap());
    let (event, earlier) = (Event::new(first.device()).unwrap(), first.enqueue(sum(), &stream));
    if is_declared {
        let hal = stream.device().hal();
        let native = hal.create_event().unwrap();
        // SAFETY: all three are alive.
        unsafe {
            hal.record_event(native, stream.handle()).and(hal.wait_event(native, other.handle()))
        }
        .unwrap();
        other.follow(&stream).unwrap();
    } else {
        stream.record(&event).and_then(|()| other.wait(&event)).unwrap();
    }
    let later = second.enqueue(sum(), &other);
    lost.abort();
    let error = peer.run(sum()).unwrap_err();
    assert!(matches!(&error, Error::Remote(it) if it.contains("abort")), "{error}");
    assert!(earlier.wait().is_err() && later.wait().is_err());
}
