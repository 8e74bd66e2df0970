//! The loader, on variants of the example backend, and the adapter's guard.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyccl_hal::plugin::{self, Plugin, SearchPath};
use anyccl_hal::{Backend, Device, DeviceInfo, Error, MemoryKind, Result};
use tempfile::TempDir;

const FILE: &str = "libanyccl_backend_example.so";

fn compile(folder: &Path, sources: &[&str], change: &str) -> PathBuf {
    let library = folder.join(FILE);
    let status = Command::new("cc")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-shared", "-fPIC", "-pthread", "-Iinclude", "-I../examples/backend"])
        .arg(format!("-DCHANGE={change}"))
        .args(sources)
        .args(["../examples/backend/fold.c", "-lm", "-o"])
        .arg(&library)
        .status();
    assert!(status.unwrap().success());
    library
}

fn fixture(folder: &Path, change: &str) -> PathBuf {
    compile(folder, &["tests/plugin/fixture.c"], change)
}

fn load(change: &str) -> Result<Plugin> {
    Plugin::load(&fixture(TempDir::new().unwrap().path(), change))
}

#[track_caller]
fn fails<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("it succeeded").to_string();
    assert!(message.contains(expected), "{message}");
}

fn assert_copies(device: &dyn Device) {
    let (from, mut to) = ([1u8, 2, 3], [0u8; 3]);
    let stream = device.create_stream().unwrap();
    // SAFETY: the example reaches any memory, and both arrays outlive the work.
    unsafe {
        device.copy(to.as_mut_ptr(), from.as_ptr(), 3, stream).unwrap();
        device.synchronize_stream(stream).unwrap();
        device.destroy_stream(stream).unwrap();
    }
    assert_eq!(to, from);
}

#[test]
fn a_missing_plugin_lists_where_it_was_sought() {
    let search = SearchPath::parse(":/absent/a::/absent/b:".as_ref()).unwrap();
    let expected = "there is no libanyccl_backend_tpu.so in /absent/a, /absent/b";
    fails(plugin::select(&[], " TPU ", &search), expected);
    fails(plugin::select(&[], "/absent/My.so ", &search), "no plug-in at /absent/My.so ");
    fails(plugin::select(&[], FILE, &search), "its path has a slash");
}

#[test]
fn the_working_directory_cannot_be_searched() {
    for list in [".", "/opt:lib", " /opt"] {
        assert!(SearchPath::parse(list.as_ref()).unwrap_err().contains("is relative"));
    }
    assert_eq!(SearchPath::parse(": :".as_ref()), Ok(SearchPath::default()));
}

#[test]
fn a_foreign_file_and_a_foreign_library_are_told_apart() {
    let folder = TempDir::new().unwrap();
    let notes = folder.path().join("notes.so");
    fs::write(&notes, "not a library\n".repeat(20)).unwrap();
    fails(Plugin::load(&notes), "cannot be loaded as a shared library");
    fails(Plugin::load(folder.path()), "is not a file");
    fails(Plugin::load(&compile(folder.path(), &[], "")), "does not export anycclBackendEntry");
}

#[test]
fn a_bad_table_is_refused_with_the_reason() {
    for (change, expected) in [
        ("t->major = 2; t->minor = 3", "is too new: it has interface 2.3"),
        ("t->major = 0", "is too old"),
        ("t = NULL", "gave no table"),
        ("t->size = 0", "has a table of 0 bytes"),
        ("t->name = NULL", "has no name"),
        ("t->name = \"Two Words\"", "bad name \"Two Words\""),
        ("t->reduce = NULL; t->unmap_host = NULL", "lacks required entries: reduce, unmap_host"),
        ("t->size = offsetof(anycclBackend_t, wait_counter) + 4", "entries: wait_counter"),
    ] {
        fails(load(change), expected);
    }
}

#[test]
fn a_shorter_table_works_without_the_entries_beyond_it() {
    let change = "t->size = offsetof(anycclBackend_t, last_error); \
                  memset((char *)t + t->size, 0xff, sizeof *t - t->size)";
    let plugin = load(change).unwrap();
    let device = plugin.open(0).unwrap();
    assert_copies(&*device);
    assert_eq!(plugin.current_device(), None);
    assert_eq!(device.synchronize_default_stream(), Ok(()));
    assert_eq!(device.can_access_peer(device.info()), Ok(false));
    // SAFETY: the range is empty.
    let mapped = unsafe { device.map_host(NonNull::dangling(), 0) };
    assert_eq!(mapped, Err(Error::Unsupported("backend example has no map_host".into())));
}

#[test]
fn a_longer_table_of_a_newer_minor_version_works() {
    assert_copies(&*load("t->minor += 5; t->size = sizeof longer").unwrap().open(0).unwrap());
}

#[test]
fn bad_answers_are_errors() {
    let change =
        "t->create_stream = bad_status; t->locate = bad_location; t->allocate = bad_address";
    let device = load(change).unwrap().open(0).unwrap();
    fails(device.create_stream(), "unknown status 99: from the future");
    fails(device.locate(ptr::null()), "unknown location 77");
    fails(device.allocate(1, MemoryKind::Device), "null or misaligned address");
}

#[test]
fn a_name_finds_the_first_file_and_auto_finds_none() {
    let [good, broken] = [(); 2].map(|()| TempDir::new().unwrap());
    let library = fixture(good.path(), "");
    fs::write(broken.path().join(FILE), "").unwrap();
    let search = |folders: [&TempDir; 2]| {
        SearchPath::parse(&std::env::join_paths(folders.map(TempDir::path)).unwrap()).unwrap()
    };
    let (first, second) = (search([&good, &broken]), search([&broken, &good]));
    assert_eq!(first.list()["example"], library);
    assert_eq!(plugin::select(&[], " Example ", &first).unwrap().device_count(), 1);
    fails(plugin::select(&[], "example", &second), "cannot be loaded");
    fails(plugin::select(&[], "auto", &first), "no backend has a device");
    fs::copy(library, good.path().join("libanyccl_backend_other.so")).unwrap();
    fails(first.load("other"), "is backend example, not other");
}

#[test]
fn a_link_to_nothing_is_not_passed_over() {
    let [first, second] = [(); 2].map(|()| TempDir::new().unwrap());
    let link = first.path().join(FILE);
    std::os::unix::fs::symlink("removed.so", &link).unwrap();
    fixture(second.path(), "");
    let folders = std::env::join_paths([first.path(), second.path()]).unwrap();
    let search = SearchPath::parse(&folders).unwrap();
    fails(search.load("example"), &format!("no plug-in at {}", link.display()));
    assert_eq!(search.list()["example"], link);
}

struct Panicking;

impl Backend for Panicking {
    fn name(&self) -> &str {
        "panicking"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        panic!("out of\0cheese")
    }

    fn open(&self, _: usize) -> Result<Arc<dyn Device>> {
        Err(Error::Unavailable("no driver".into()))
    }
}

anyccl_hal::export_backend!(Panicking);

#[test]
fn a_panic_stops_at_the_boundary() {
    // SAFETY: the macro's table lasts.
    let plugin = unsafe { Plugin::from_table(anycclBackendEntry()) }.unwrap();
    assert_eq!(plugin.devices(), Err(Error::Driver("the backend panicked: out of cheese".into())));
    assert!(plugin::export(|| -> Panicking { panic!("at the start") }).is_none());
}
