//! Gives the shared library the name that it is installed under.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let major = env!("CARGO_PKG_VERSION_MAJOR");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libanyccl.so.{major}");
    // The library's threads may outlive a dlclose, so their code must too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
