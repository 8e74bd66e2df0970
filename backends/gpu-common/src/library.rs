//! Loading a vendor's library.

use std::ffi::{CStr, c_char};

use anyccl_hal::{Error, Result};

/// A library that is never unloaded.
#[derive(Clone, Copy)]
pub struct Library {
    /// The file that was asked for.
    pub name: &'static str,
    loaded: &'static libloading::Library,
}

impl Library {
    /// Opens a library with these flags for `dlopen`, besides `RTLD_LAZY`. The error is the loader's.
    ///
    /// # Safety
    ///
    /// Its initialisers ask nothing of the process.
    pub unsafe fn open(name: &'static str, flags: i32) -> std::result::Result<Self, String> {
        use libloading::os::unix;
        // SAFETY: as promised.
        match unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | flags) } {
            Ok(loaded) => Ok(Self { name, loaded: Box::leak(Box::new(loaded.into())) }),
            Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
        }
    }

    /// Finds a function of the `api` driver.
    ///
    /// # Safety
    ///
    /// `F` is its type.
    pub unsafe fn symbol<F: Copy>(self, api: &str, symbol: &str) -> Result<F> {
        let name = self.name;
        // SAFETY: as promised, and the library is never unloaded.
        unsafe { self.loaded.get::<F>(symbol) }.map(|found| *found).map_err(|_| {
            Error::Unavailable(format!("{name} lacks {symbol}, so it is no complete {api} driver"))
        })
    }
}

/// Declares a struct with a method for each entry point, which returns an error code, and `find`,
/// which loads them. The caller's `check(&self, name, code)` turns a code into an [`Outcome`](crate::Outcome).
#[macro_export]
macro_rules! entry_points {
    (
        $table:ident for $api:literal { $($field:ident: $field_type:ty),* }
        $($name:ident($($argument:ident: $type:ty),*);)*
    ) => {
        pub struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> ::std::ffi::c_uint,)*
            $($field: $field_type,)*
        }

        impl $table {
            fn find(library: $crate::Library, $($field: $field_type),*) -> ::anyccl_hal::Result<Self> {
                // SAFETY: the signatures are those of the vendor's header.
                Ok(unsafe { Self { $($name: library.symbol($api, stringify!($name))?,)* $($field),* } })
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> $crate::Outcome {
                // SAFETY: the caller keeps the entry point's rules.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

/// Joins a driver's name for an error and its words, if it has both.
///
/// # Safety
///
/// Each is null or a C string.
pub unsafe fn explanation(texts: [*const c_char; 2]) -> Option<String> {
    // SAFETY: as promised.
    let [name, words] = texts.map(|it| (!it.is_null()).then(|| unsafe { CStr::from_ptr(it) }));
    Some(format!("{} ({})", name?.to_string_lossy(), words?.to_string_lossy()))
}

/// The text that a driver has written into a buffer, up to the first NUL.
pub fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// Whether a driver's variable is set to anything but 0.
pub fn is_switched_on(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|it| !matches!(it.trim(), "" | "0"))
}

/// No call tells how many hardware queues a device has, so this reads the variable that the driver
/// reads as it starts.
pub fn hardware_queues(variable: &str, default: usize, most: usize) -> usize {
    let setting = std::env::var(variable).unwrap_or_default();
    setting.trim().parse().map_or(default, |queues: i64| queues.clamp(1, most as i64) as usize)
}
