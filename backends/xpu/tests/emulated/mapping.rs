//! Mapping the application's host memory.

use anyccl_hal::{DataType, Location, MemoryKind};
use rustix::mm::{MapFlags, munmap};

use crate::rig::{BYTES, Rig, pages};
use crate::{assert_error, count, on_every_profile, with};

/// The size of a ring, which is no multiple of a large page.
const LARGE: usize = (2 << 20) + BYTES;

#[test]
fn two_devices_share_a_mapping_and_reach_it_through_a_table() {
    on_every_profile(|| {
        for bytes in [BYTES, LARGE] {
            let (mut first, mut second) = (Rig::open(0)?, Rig::open(1)?);
            let pages = pages(0, bytes, MapFlags::SHARED);
            let mapped = first.map_pages(pages, bytes)?;
            assert_eq!(second.map_pages(pages, bytes)?, mapped);
            first.release()?;
            let last = mapped.wrapping_add(bytes - BYTES);
            assert_eq!(second.device.locate(last)?, Location::Shared);
            let ones = second.filled(1)?;
            // SAFETY: the pages are that long, and nothing else uses them meanwhile.
            unsafe {
                pages.write_bytes(3, bytes);
                second.sum(DataType::U8, &[[ones; 8].as_slice(), &[last]].concat(), last)?;
                second.release()?;
                assert_eq!(pages.add(bytes - 1).read(), 11);
            }
            assert_eq!(second.device.locate(pages)?, Location::Host);
        }
        Ok(())
    });
}

#[test]
fn pages_may_go_once_they_are_unmapped_though_the_driver_reuses_memory() {
    with(&[("EMULATED_INTEL_GPU", "arc-b")], || {
        let mut rig = Rig::open(0)?;
        let (gone, kept) = (pages(1, BYTES, MapFlags::SHARED), pages(2, BYTES, MapFlags::SHARED));
        rig.map_pages(gone, BYTES).and(rig.map_pages(kept, BYTES))?;
        rig.release()?;
        // SAFETY: nothing uses them.
        unsafe { munmap(gone.cast(), BYTES) }.unwrap();
        let mut rig = Rig::open(0)?;
        let mapped = rig.map(3)?;
        assert_eq!(rig.read(mapped)?, 3);
        for _ in 0..4 {
            // SAFETY: it is that long.
            unsafe { rig.allocate(MemoryKind::Pinned)?.write_bytes(9, BYTES) };
        }
        assert_eq!(rig.read(kept)?, 2);
        Ok(())
    });
}

#[test]
fn a_driver_that_pools_host_memory_still_maps_the_pages() {
    with(&[("EMULATED_HOST_POOL", "1")], || {
        let mut rig = Rig::open(0)?;
        let mapped = rig.map(3)?;
        assert_eq!(rig.read(mapped)?, 3);
        Ok(())
    });
}

#[test]
fn private_pages_are_mapped_only_where_that_is_safe() {
    let private = |bytes| Rig::open(1)?.map_pages(pages(0, bytes, MapFlags::PRIVATE), bytes);
    with(&[], || {
        assert_error(private(LARGE), &["Unsupported", "past their end"]);
        private(BYTES).map(drop)
    });
    with(&[("EMULATED_INTEL_GPU", "arc-b")], || {
        assert_error(private(BYTES), &["Unsupported", "keep them for reuse"]);
        Ok(())
    });
}

#[test]
fn a_device_that_fails_the_proof_maps_nothing_and_says_why() {
    with(&[("EMULATED_BROKEN_MAPPING", "2")], || {
        assert_error(Rig::open(1)?.map(0), &["Unsupported", "pattern did not come back"]);
        assert_eq!(count(c"live_registrations"), 0);
        Rig::open(0)?.map(0).map(drop)
    });
}

#[test]
fn a_driver_may_be_unable_to_map() {
    with(&[("EMULATED_HOST_MAPPING", "0")], || {
        assert_error(Rig::open(0)?.map(0), &["Unsupported", "cannot map host memory"]);
        Ok(())
    });
}
