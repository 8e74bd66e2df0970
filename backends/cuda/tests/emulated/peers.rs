//! Sharing device memory within a process and between two.

use std::env;
use std::process::Command;

use anyccl_hal::{Device, ExportedMemory, Location, MemoryKind};
use tempfile::NamedTempFile;

use crate::child;
use crate::support::{Word, double, driver_counter, isolated, open, read, write};

const NO_PEERS: &[(&str, &str)] = &[("EMULATED_PEER_ACCESS", "0")];
/// Names a file with an export, which a process that finds this set is to import.
pub const EXPORT_FILE: &str = "ANYCCL_TEST_EXPORT";

pub fn given_export() -> Option<ExportedMemory> {
    let bytes = std::fs::read(env::var_os(EXPORT_FILE)?).unwrap();
    Some(ExportedMemory { bytes, descriptor: None })
}

/// The export of `word`, in a file.
pub fn export_to_file(owner: &dyn Device, word: &Word) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    // SAFETY: it is a live allocation of the device.
    std::fs::write(&file, unsafe { owner.export(word.ptr) }.unwrap().bytes).unwrap();
    file
}

/// Doubles a word of device 0's on device 0, and again on device 1 if that has access.
fn import_on_both_devices(export: &ExportedMemory, has_access: bool) {
    let owner = open(0).info().clone();
    for (device, has_access) in [(open(0), true), (open(1), has_access)] {
        assert_eq!(device.can_access_peer(&owner), Ok(has_access));
        // SAFETY: its owner outlives the imports.
        let imports = [(); 2].map(|()| unsafe { device.import(export) });
        if !has_access {
            let refusal = imports[0].clone().unwrap_err().to_string();
            assert!(refusal.contains("CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"), "{refusal}");
            continue;
        }
        let [first, second] = imports.map(Result::unwrap);
        // SAFETY: it was imported, and is not used after.
        unsafe { device.release_import(first) }.unwrap();
        assert_eq!(device.locate(second.as_ptr()), Ok(Location::Device));
        double(&*device, second);
        // SAFETY: as above.
        unsafe { device.release_import(second) }.unwrap();
    }
    assert_eq!((driver_counter(c"host_bytes"), driver_counter(c"live_imports")), (0, 0));
}

fn share(has_access: bool, import: impl FnOnce(&dyn Device, &Word)) {
    let owner = open(0);
    let word = Word::new(&*owner, MemoryKind::Device).unwrap();
    assert_eq!(open(1).locate(word.address()), Ok(Location::Unreachable));
    write(&*owner, word.ptr, 5);
    import(&*owner, &word);
    assert_eq!(read(&*owner, word.ptr), if has_access { 20 } else { 10 });
}

fn within_a_process(has_access: bool) {
    share(has_access, |owner, word| {
        // SAFETY: it is a live allocation of the device.
        import_on_both_devices(&unsafe { owner.export(word.ptr) }.unwrap(), has_access);
    });
}

fn between_processes(has_access: bool) {
    if let Some(export) = given_export() {
        return import_on_both_devices(&export, has_access);
    }
    share(has_access, |owner, word| {
        let file = export_to_file(owner, word);
        let mut this_test = Command::new(env::current_exe().unwrap());
        child::output_of(this_test.args(env::args_os().skip(1)).env(EXPORT_FILE, file.path()));
    });
}

#[test]
fn within_a_process_with_peer_access() {
    isolated(&[], || within_a_process(true));
}

#[test]
fn within_a_process_without_peer_access() {
    isolated(NO_PEERS, || within_a_process(false));
}

#[test]
fn between_processes_with_peer_access() {
    isolated(&[], || between_processes(true));
}

#[test]
fn between_processes_without_peer_access() {
    isolated(NO_PEERS, || between_processes(false));
}

#[test]
fn strange_peers_and_exports_are_refused() {
    isolated(&[], || {
        let device = open(0);
        let mut unseen = device.info().clone();
        unseen.uuid[0] ^= 0xff;
        assert_eq!(device.can_access_peer(&unseen), Ok(false));

        let word = Word::new(&*device, MemoryKind::Device).unwrap();
        // SAFETY: it is a live allocation of the device.
        let mut export = unsafe { device.export(word.ptr) }.unwrap();
        // With the same process id in another namespace, its address must not be trusted.
        export.bytes[0] ^= 1;
        // SAFETY: the backend checks the bytes, and refuses them.
        let refusal = unsafe { device.import(&export) }.unwrap_err().to_string();
        assert!(refusal.starts_with("cuIpcOpenMemHandle failed"), "{refusal}");
        export.bytes.truncate(3);
        // SAFETY: as above.
        let refusal = unsafe { device.import(&export) }.unwrap_err().to_string();
        assert_eq!(refusal, "3 bytes are no export of CUDA memory");
    });
}
