//! The part of libfabric's ABI that is used. Its calls are inline functions over tables, and a
//! struct that only libfabric allocates is declared up to the last member that is needed.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

/// Declares the items, and what must be true of them in C.
macro_rules! declare {
    (
        $(const $constant:ident: $integer:ty = $value:expr;)*
        $(struct $name:ident { $($field:ident: $type:ty,)* })*
    ) => {
        $(pub const $constant: $integer = $value;)*
        $(
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        #[cfg(all(test, feature = "header-test"))]
        fn conditions() -> Vec<String> {
            vec![
                $(format!("{} == {}", stringify!($constant), $constant),)*
                $($(format!(
                    "offsetof(struct {0}, {1}) == {2} && sizeof(((struct {0} *)0)->{1}) == {3}",
                    stringify!($name),
                    stringify!($field).trim_start_matches("r#"),
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                ),)*)*
            ]
        }
    };
}

type Any = *mut c_void;

// These came with versions 1.18 and 1.19, so the headers that are tested against may lack them.
pub const FI_OPT_CUDA_API_PERMITTED: c_int = FI_OPT_FI_HMEM_P2P + 2;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = FI_OPT_FI_HMEM_P2P + 3;

declare! {
    const FI_TAGGED: u64 = 1 << 3;
    const FI_RECV: u64 = 1 << 10;
    const FI_SEND: u64 = 1 << 11;
    const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    const FI_HMEM_DEVICE_ONLY: u64 = 1 << 46;
    const FI_HMEM: u64 = 1 << 47;
    const FI_DIRECTED_RECV: u64 = 1 << 59;
    const FI_LOCAL_COMM: u64 = 1 << 51;
    const FI_REMOTE_COMM: u64 = 1 << 52;
    const FI_CONTEXT: u64 = 1 << 59;
    const FI_CONTEXT2: u64 = 1 << 52;
    const FI_MR_LOCAL: c_int = 1 << 2;
    const FI_MR_VIRT_ADDR: c_int = 1 << 4;
    const FI_MR_ALLOCATED: c_int = 1 << 5;
    const FI_MR_PROV_KEY: c_int = 1 << 6;
    const FI_MR_ENDPOINT: c_int = 1 << 9;
    const FI_MR_HMEM: c_int = 1 << 10;
    const FI_HMEM_CUDA: c_int = 1;
    const FI_HMEM_ROCR: c_int = 2;
    const FI_HMEM_ZE: c_int = 3;
    const FI_OPT_ENDPOINT: c_int = 0;
    const FI_OPT_FI_HMEM_P2P: c_int = 8;
    const FI_HMEM_P2P_REQUIRED: c_int = 1;
    const FI_BUS_PCI: c_int = 1;
    const FI_LINK_DOWN: c_int = 1;
    const FI_SOCKADDR: u32 = 1;
    const FI_SOCKADDR_IN6: u32 = 3;
    const FI_EP_RDM: c_int = 3;
    const FI_THREAD_SAFE: c_int = 1;
    const FI_THREAD_DOMAIN: c_int = 3;
    const FI_PROGRESS_MANUAL: c_int = 2;
    const FI_RM_ENABLED: c_int = 2;
    const FI_CQ_FORMAT_MSG: c_int = 2;
    const FI_WAIT_NONE: c_int = 0;
    const FI_WAIT_FD: c_int = 3;
    const FI_GETWAIT: c_int = 5;
    const FI_ENABLE: c_int = 6;
    const FI_EAGAIN: isize = 11;
    const FI_ENODATA: isize = 61;
    const FI_ENOPROTOOPT: isize = 92;
    const FI_EAVAIL: isize = 259;
    const FI_ADDR_UNSPEC: u64 = u64::MAX;

    struct fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Any,
        dest_addr: Any,
        handle: Any,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: *const fid_nic,
    }
    struct fid_nic {
        fid: fid,
        device_attr: Any,
        bus_attr: *const fi_bus_attr,
        link_attr: *const fi_link_attr,
    }
    struct fi_bus_attr {
        bus_type: c_int,
        attr: fi_pci_attr,
    }
    struct fi_pci_attr {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }
    struct fi_link_attr {
        address: Any,
        mtu: usize,
        speed: usize,
        state: c_int,
    }
    struct fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
    }
    struct fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
    }
    struct fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
    }
    struct fi_domain_attr {
        domain: Any,
        name: *mut c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
    }
    struct fi_fabric_attr {
        fabric: Any,
        name: *mut c_char,
        prov_name: *mut c_char,
    }

    struct fid {
        fclass: usize,
        context: Any,
        ops: *const fi_ops,
    }
    struct fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Any) -> c_int,
    }

    struct fid_fabric {
        fid: fid,
        ops: *const fi_ops_fabric,
    }
    struct fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Any) -> c_int,
        passive_ep: Any,
        eq_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Any) -> c_int,
        wait_open: Any,
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }

    struct fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_set: Any,
    }
    struct fid_eq {
        fid: fid,
    }

    struct fid_domain {
        fid: fid,
        ops: *const fi_ops_domain,
        mr: *const fi_ops_mr,
    }
    struct fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Any) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Any) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Any) -> c_int,
    }
    struct fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(*mut fid, Any, usize, u64, u64, u64, u64, *mut *mut fid_mr, Any) -> c_int,
        regv: Any,
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    struct fi_mr_attr {
        mr_iov: *const libc::iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: Any,
        auth_key_size: usize,
        auth_key: Any,
        iface: c_int,
        device: u64,
    }
    struct fid_mr {
        fid: fid,
        mem_desc: Any,
    }

    struct fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: Any,
        flags: u64,
    }
    struct fid_av {
        fid: fid,
        ops: *const fi_ops_av,
    }
    struct fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, Any) -> c_int,
    }

    struct fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: Any,
    }
    struct fid_cq {
        fid: fid,
        ops: *const fi_ops_cq,
    }
    struct fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        readfrom: Any,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    struct fi_cq_msg_entry {
        op_context: Any,
        flags: u64,
        len: usize,
    }
    struct fi_cq_err_entry {
        op_context: Any,
        flags: u64,
        len: usize,
        buf: Any,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: Any,
        err_data_size: usize,
    }

    struct fid_ep {
        fid: fid,
        ops: *const fi_ops_ep,
        cm: *const fi_ops_cm,
        msg: Any,
        rma: Any,
        tagged: *const fi_ops_tagged,
    }
    struct fi_ops_ep {
        size: usize,
        cancel: Any,
        getopt: Any,
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    struct fi_ops_cm {
        size: usize,
        setname: Any,
        getname: unsafe extern "C" fn(*mut fid, Any, *mut usize) -> c_int,
    }
    struct fi_ops_tagged {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, Any, usize, Any, u64, u64, u64, Any) -> isize,
        recvv: Any,
        recvmsg: Any,
        send: unsafe extern "C" fn(*mut fid_ep, Any, usize, Any, u64, u64, Any) -> isize,
    }
}

#[cfg(all(test, feature = "header-test"))]
mod tests {
    use super::*;

    /// The compiler's complaints, if it has any.
    fn compare(conditions: &[String]) -> Result<(), String> {
        let headers = ["fabric", "fi_cm", "fi_domain", "fi_errno", "fi_tagged"];
        let includes = headers.iter().map(|header| format!("#include <rdma/{header}.h>\n"));
        let assertions = conditions.iter().map(|it| format!("_Static_assert({it}, {it:?});\n"));
        let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        std::fs::write(&file, includes.chain(assertions).collect::<String>()).unwrap();
        let mut compiler = std::process::Command::new("cc");
        let output = compiler.arg("-fsyntax-only").arg(file.path()).output().expect("a C compiler");
        output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
    }

    #[test]
    fn every_declaration_matches_the_headers() {
        let whole = [
            ("fi_av_attr", size_of::<fi_av_attr>()),
            ("fi_eq_attr", size_of::<fi_eq_attr>()),
            ("fi_cq_attr", size_of::<fi_cq_attr>()),
            ("fi_cq_msg_entry", size_of::<fi_cq_msg_entry>()),
            ("fi_context2", size_of::<crate::Context>()),
        ];
        let sizes = whole.map(|(name, size)| format!("sizeof(struct {name}) == {size}"));
        compare(&[conditions(), sizes.into()].concat()).unwrap_or_else(|text| panic!("{text}"));
    }

    #[test]
    fn a_wrong_declaration_is_caught() {
        let complaints = compare(&["FI_TAGGED == 1".into()]).unwrap_err();
        assert!(complaints.contains("static assertion failed"), "{complaints}");
    }
}
