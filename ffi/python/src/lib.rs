//! `anyccl._native`: communicators that take addresses. The package's Python checks the arrays
//! behind them, and keeps those alive.

mod arrays;
mod call;
mod communicator;
mod device;
mod dlpack;
mod error;
mod export;
mod join;
mod plain;
mod plan;
mod signals;
mod tensors;
mod window;
mod work;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::arrays::ArrayCalls;
    #[pymodule_export]
    use crate::communicator::Communicator;
    #[pymodule_export]
    use crate::device::{Memory, Stream, SyclQueue, xpu_uuids};
    #[pymodule_export]
    use crate::export::{address_of, read_dlpack};
    #[pymodule_export]
    use crate::join::connect;
    #[pymodule_export]
    use crate::plan::Proved;
    #[pymodule_export]
    use crate::tensors::TensorCalls;
    #[pymodule_export]
    use crate::window::{View, Window};
    #[pymodule_export]
    use crate::work::{Completions, Work};

    #[pymodule_export]
    const VERSION: &str = anyccl::VERSION;
}
