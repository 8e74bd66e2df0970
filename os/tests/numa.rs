//! Where the library's pages lie. It has a process to itself, since the node is the whole process's.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyccl_os::{HostTopology, Pages, numa};

/// `None` where the system will not say, as in a container or an emulator.
fn policy_of(pages: &Pages) -> Option<c_int> {
    const BY_ADDRESS: usize = 2;
    let (mut policy, start) = (0, pages.start().as_ptr());
    // SAFETY: it writes one integer.
    let status = unsafe {
        let mask = null_mut::<u8>();
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, mask, 0usize, start, BY_ADDRESS)
    };
    (status == 0).then_some(policy)
}

#[test]
fn pages_prefer_the_node_of_the_processs_devices_while_there_is_only_one() {
    let policies = || {
        let shared = Pages::shared("test", Pages::UNIT).unwrap().0;
        [Pages::private(Pages::UNIT).unwrap(), shared].each_ref().map(policy_of)
    };
    let (usual, node) = (policies(), HostTopology::get().nodes().first().map_or(0, |it| it.id));
    assert_eq!(numa::of_process(), None);

    [node, node].into_iter().for_each(numa::add_device);
    assert_eq!(numa::of_process(), Some(node));
    assert_eq!(policies(), usual.map(|it| it.and(Some(libc::MPOL_PREFERRED))));

    [node + 1, node].into_iter().for_each(numa::add_device);
    assert_eq!((numa::of_process(), policies()), (None, usual));
}
