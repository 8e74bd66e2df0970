//! The application's own contexts, streams and memory.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Duration;

use anyccl_cuda::CudaBackend;
use anyccl_hal::{Backend, Error, KernelPlans, Location, MemoryKind};
use anyccl_kernels::KERNEL_PLAN_FORMAT;
use cudarc::driver::{result, sys};

use crate::child;
use crate::support::{SUM, Word, double, driver_counter, isolated, open, read, write};

fn create_context(device: i32) -> sys::CUcontext {
    let mut context = null_mut();
    result::init().unwrap();
    // SAFETY: it only writes the handle.
    unsafe { sys::cuCtxCreate_v2(&mut context, 0, device) }.result().unwrap();
    context
}

fn current_context() -> Option<sys::CUcontext> {
    result::ctx::get_current().unwrap()
}

pub fn create_stream() -> sys::CUstream {
    result::stream::create(result::stream::StreamKind::NonBlocking).unwrap()
}

#[test]
fn a_thread_with_no_context_is_left_with_none() {
    isolated(&[], || {
        assert_eq!(CudaBackend.current_device(), None);
        let device = open(1);
        let word = Word::new(&*device, MemoryKind::Device).unwrap();
        write(&*device, word.ptr, 3);
        assert_eq!((current_context(), CudaBackend.current_device()), (None, None));
        assert_eq!(CudaBackend.open(2).err().unwrap().to_string(), "backend cuda has no device 2");
    });
}

#[test]
fn its_context_is_adopted_and_stays_current() {
    isolated(&[], || {
        // The second context follows the end of the first, and must not inherit its kernels.
        for _ in 0..2 {
            let context = create_context(1);
            assert_eq!(CudaBackend.current_device(), Some(1));
            let (device, other) = (open(1), open(0));
            // SAFETY: a context is current.
            let address = unsafe { result::malloc_sync(4) }.unwrap();
            let word = || NonNull::new(address as *mut u8).unwrap();
            assert_eq!(device.locate(word().as_ptr()), Ok(Location::Device));
            assert_eq!(other.locate(word().as_ptr()), Ok(Location::Unreachable));
            write(&*device, word(), 21);
            thread::scope(|scope| _ = scope.spawn(|| double(&*device, word())));
            assert_eq!(read(&*device, word()), 42);
            drop((device, other));
            assert_eq!(current_context(), Some(context));
            // SAFETY: both are this test's, and nothing uses them after.
            unsafe { result::free_sync(address).and(sys::cuCtxDestroy_v2(context).result()) }
                .unwrap();
        }
    });
}

#[test]
fn a_device_opens_again_after_a_reset() {
    isolated(&[], || {
        for _ in 0..2 {
            let device = open(0);
            let word = Word::pinned(&*device, 4);
            double(&*device, word.ptr);
            assert_eq!(word.atomic().load(Acquire), 8);
            drop(word);
            drop(device);
            // SAFETY: nothing of the context is used after.
            unsafe { sys::cuDevicePrimaryCtxReset_v2(0) }.result().unwrap();
        }
    });
}

#[test]
fn its_own_and_the_default_streams_are_borrowed() {
    // SAFETY: the test made the handles and the memory, and keeps them until the work has run.
    isolated(&[], || unsafe {
        create_context(0);
        let (device, own) = (open(0), create_stream());
        for native in [own, null_mut(), 1 as _, 2 as _] {
            let [gate, mark] = [0, 0].map(|value| Word::pinned(&*device, value));
            let stream = device.borrow_stream(native.cast()).unwrap();
            assert_eq!(stream.0, native as usize);
            device.wait(gate.address(), 1, stream).unwrap();
            device.signal(mark.address(), 1, stream).unwrap();
            device.destroy_stream(stream).unwrap();
            assert_eq!(sys::cuStreamQuery(native), sys::CUresult::CUDA_ERROR_NOT_READY);
            gate.atomic().store(1, Release);
            result::stream::synchronize(native).unwrap();
            assert_eq!(mark.atomic().load(Acquire), 1);
        }

        let other = open(1);
        let refusal = other.borrow_stream(own.cast()).unwrap_err().to_string();
        assert!(refusal.ends_with("of another device or CUDA context than device 1"), "{refusal}");
        result::stream::destroy(own).unwrap();
    });
}

#[test]
fn the_per_thread_stream_is_each_threads_own() {
    // SAFETY: the test made the handles and the memory, and keeps them until the work has run.
    isolated(&[], || unsafe {
        let device = open(0);
        let (stream, never) = (device.borrow_stream(2 as _).unwrap(), Word::pinned(&*device, 0));
        device.wait(never.address(), 1, stream).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(device.synchronize_stream(stream), Ok(()));
                device.abort_stream(stream).unwrap();
            });
        });
        assert_eq!(device.query_stream(stream), Ok(false));
        device.abort_stream(stream).unwrap();
        assert_eq!(device.synchronize_stream(stream), Err(Error::Aborted));
        device.destroy_stream(stream).unwrap();
    });
}

#[test]
fn what_is_given_back_after_a_reset_touches_nothing() {
    // SAFETY: the test made the handles and the memory, and keeps them until the work has run.
    let body = || unsafe {
        result::init().unwrap();
        result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap();
        let old = open(0);
        let stale = Word::new(&*old, MemoryKind::Device).unwrap();
        sys::cuDevicePrimaryCtxReset_v2(0).result().unwrap();

        // The dead context is still current.
        let new = open(0);
        let fresh = Word::new(&*new, MemoryKind::Device).unwrap();
        assert_eq!(fresh.ptr, stale.ptr);
        let refusal = old.free(stale.ptr, MemoryKind::Device).unwrap_err().to_string();
        assert!(refusal.contains("CUDA_ERROR_CONTEXT_IS_DESTROYED"), "{refusal}");
        drop(stale);
        drop(old);
        write(&*new, fresh.ptr, 6);
        assert_eq!(read(&*new, fresh.ptr), 6);
    };
    if let Some(command) = child::command(body) {
        child::output_of(command().env("EMULATED_LEAKS", "ignore"));
    }
}

#[test]
fn a_capture_is_refused_and_left_whole() {
    // SAFETY: the test made the handles and the memory, and keeps them until the work has run.
    isolated(&[], || unsafe {
        create_context(0);
        let (device, own) = (open(0), create_stream());
        let (word, event) = (Word::pinned(&*device, 0), device.create_event().unwrap());
        let stream = device.borrow_stream(own.cast()).unwrap();
        let global = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        sys::cuStreamBeginCapture_v2(own, global).result().unwrap();

        for refusal in [
            device.wait(word.address(), 1, stream),
            device.signal(word.address(), 1, stream),
            device.copy(word.address(), word.address::<u8>().add(1), 1, stream),
            device.reduce(
                &SUM,
                &[word.address::<u8>().cast_const(); 9],
                &[word.address()],
                1,
                stream,
            ),
            device.record_event(event, stream),
            device.wait_event(event, stream),
            device.query_stream(stream).map(drop),
            device.synchronize_stream(stream),
        ] {
            assert!(matches!(refusal, Err(Error::Unsupported(_))), "{refusal:?}");
        }
        // Other work goes on: allocating, synchronizing and freeing.
        let handles = driver_counter(c"live_handles");
        write(&*device, Word::new(&*device, MemoryKind::Device).unwrap().ptr, 1);
        assert_eq!(driver_counter(c"live_handles"), handles);

        sys::cuStreamEndCapture(own, &mut null_mut()).result().unwrap();
        let mut mode = global;
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
        assert_eq!(mode, global);
        device.destroy_event(event).and(device.destroy_stream(stream)).unwrap();
        result::stream::destroy(own).unwrap();
    });
}

#[test]
fn a_device_opens_while_another_waits_to_load_its_kernels() {
    // SAFETY: the test made the handles and the memory, and keeps them until the work has run.
    isolated(&[], || unsafe {
        let opened = open(1);
        let gate = Word::pinned(&*opened, 0);
        create_context(0);
        let own = create_stream();
        sys::cuStreamWaitValue32_v2(own, gate.address::<u8>() as _, 1, 0).result().unwrap();
        let (_first, _again) = thread::scope(|scope| {
            let loader = scope.spawn(|| open(0));
            // The pause only makes it likely that the load has begun.
            thread::sleep(Duration::from_millis(100));
            let again = open(1);
            gate.atomic().store(1, Release);
            (loader.join().unwrap(), again)
        });
        result::stream::destroy(own).unwrap();
    });
}

#[test]
fn the_default_stream_is_left_alone_while_a_blocking_stream_is_captured() {
    // SAFETY: the test made the handles.
    isolated(&[], || unsafe {
        create_context(0);
        let (device, kind) = (open(0), result::stream::StreamKind::Default);
        let (blocking, apart) = (result::stream::create(kind).unwrap(), create_stream());
        for own in [blocking, apart] {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            sys::cuStreamBeginCapture_v2(own, mode).result().unwrap();
            let refusal = device.synchronize_default_stream().err().map(|it| it.to_string());
            assert_eq!(refusal.is_some_and(|it| it.contains("CAPTURE_IMPLICIT")), own == blocking);
            sys::cuStreamEndCapture(own, &mut null_mut()).result().unwrap();
            result::stream::destroy(own).unwrap();
        }
    });
}

#[test]
fn the_graph_of_an_invalidated_capture_is_not_touched() {
    // SAFETY: the test made the handles, and the launch is refused.
    isolated(&[], || unsafe {
        create_context(0);
        let (device, own) = (open(0), create_stream());
        let stream = device.borrow_stream(own.cast()).unwrap();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        sys::cuStreamBeginCapture_v2(own, mode).result().unwrap();
        result::stream::synchronize(own).unwrap_err();

        assert_ne!(device.capture_of(stream), Ok(0));
        let launch = device.run_kernel_plans(&KernelPlans::new(&[0; 16], (1, 1), &[stream], &[]));
        let refusal = launch.unwrap_err().to_string();
        assert!(refusal.contains("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"), "{refusal}");
        sys::cuStreamEndCapture(own, &mut null_mut()).result().unwrap_err();
        device.destroy_stream(stream).unwrap();
        result::stream::destroy(own).unwrap();
    });
}

#[test]
fn a_green_context_holds_fewer_blocks_than_its_device() {
    let body = || println!("{} blocks", open(0).kernel_blocks(KERNEL_PLAN_FORMAT));
    let Some(command) = child::command(body) else { return };
    for (name, value, blocks) in [
        ("EMULATED_GREEN_CONTEXTS", "0", "16 blocks"),
        ("EMULATED_GREEN_CONTEXTS", "1", "8 blocks"),
        ("EMULATED_FAIL", "cuCtxGetDevResource:1:801", "16 blocks"),
    ] {
        assert!(child::output_of(command().env(name, value)).contains(blocks), "{name}={value}");
    }
}
