//! The library's errors, as the package's exceptions.

use anyccl::Error;
use pyo3::exceptions::PyValueError;
use pyo3::{PyErr, import_exception};

import_exception!(anyccl._errors, AbortedError);
import_exception!(anyccl._errors, AnycclError);
import_exception!(anyccl._errors, ConfigError);
import_exception!(anyccl._errors, MismatchError);
import_exception!(anyccl._errors, RemoteError);
import_exception!(anyccl._errors, TimedOutError);
import_exception!(anyccl._errors, UnsupportedError);

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidArgument(_) => PyValueError::new_err(message),
        Error::Config(_) => ConfigError::new_err(message),
        Error::Mismatch(_) => MismatchError::new_err(message),
        Error::Remote(_) => RemoteError::new_err(message),
        Error::Timeout(_) => TimedOutError::new_err(message),
        Error::Aborted | Error::Backend(anyccl::hal::Error::Aborted) => {
            AbortedError::new_err(message)
        }
        Error::Unsupported(_) => UnsupportedError::new_err(message),
        _ => AnycclError::new_err(message),
    }
}
